//! Events, their outcomes and the error codes: the words that every other module shares.

mod caller;
mod dead_letter;
mod deferred;
mod error;
mod events;
mod failed_keys;
mod identity;
mod outcome;

pub(crate) use self::error::reject;
pub use self::{
    caller::*, dead_letter::*, deferred::*, error::*, events::*, failed_keys::*, identity::*,
    outcome::*,
};
