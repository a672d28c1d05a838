//! Events, their outcomes and the error codes: the words that every other module shares.

mod error;
mod events;

pub(crate) use self::error::reject;
pub use self::{error::*, events::*};
