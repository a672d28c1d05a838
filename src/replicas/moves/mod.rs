//! Changes a topic's routing without letting a key's new events overtake its old ones.
//!
//! Any replica may propose the next `Decision` about a topic, and the first one of each version in the fleet topic
//! counts. So a move has no leader, and survives any replica's death.
//!
//! 1. A reload gives the fleet the new routing, and the next heartbeat says that this replica wants it.
//! 2. `core/step.rs` begins the move once all agree. `routing/moved.rs` works out which partitions keys can leave.
//! 3. `groups.rs` asks Kafka about the groups, and `core/groups.rs` judges the answers. On a topic with owners,
//!    `inherit.rs` reads the moving keys' ids ahead, so that only the remainder is read during the hold.
//! 4. The stage `Holding` closes each `Gate` to leaving keys. A replica confirms it once no lease of an earlier
//!    decision is in use.
//! 5. All confirm once more, in the stage `Draining`, since an owner may have taken a forward after its first
//!    confirmation. Owners take no leaving key from then on.
//! 6. When every old partition has an owner that has confirmed, a replica reads the cuts. A stalled former owner is
//!    fenced by then, so its batch cannot land behind a cut.
//! 7. A partition switches when all groups have committed its cut. The `Gate` opens, and the held requests are placed
//!    again.

pub mod core;
mod groups;
mod inherit;
mod offsets;

pub use self::{
    groups::{GroupWatcher, prompt_commits},
    inherit::inherit,
    offsets::{BACKOFF, TIMEOUT, read_cuts},
};
