//! What the answers of the owners' group mean for a member's lease on its partitions.

use std::time::{Duration, Instant};

use crate::kafka::{Generation, ResponseError};

/// How long after a heartbeat was sent the owner may still send. It is below the group's session timeout, so an
/// owner that has lost touch stops before its partitions are given to another.
pub const LEASE: Duration = Duration::from_secs(4);
/// The window's start moves on, and a stale one makes the next owner read more than it needs.
const COMMIT_INTERVAL: Duration = Duration::from_secs(30);

/// The coordinator's answer. An error of `None` means that there was none.
type Answer = Result<(), Option<ResponseError>>;

#[derive(Debug, PartialEq)]
pub enum Next {
    /// Tell the other replicas where the owner is, and report with `on_committed`.
    CommitAddress,
    ExtendLease(Instant),
    /// The coordinator may be moving. If it stays away, the lease runs out.
    Wait,
    /// The member is still in the group, and can hand its partitions over in order.
    HandOver,
    /// The group has gone on without it.
    Stop,
}

#[derive(Default)]
pub struct Membership {
    generation: Option<Generation>,
    committed_at: Option<Instant>,
}

impl Membership {
    /// Says whether nobody else can have had the partitions that the member keeps.
    pub fn on_joined(&mut self, generation: &Generation) -> bool {
        self.committed_at = None;
        let last = self.generation.replace(generation.clone());
        last.is_some_and(|last| generation.continues(&last))
    }

    pub fn on_heartbeat(&self, sent_at: Instant, answer: Answer) -> Next {
        let is_commit_due = self
            .committed_at
            .is_none_or(|last| sent_at >= last + COMMIT_INTERVAL);
        match answer {
            Ok(()) if is_commit_due => Next::CommitAddress,
            Ok(()) => Next::ExtendLease(sent_at + LEASE),
            Err(error) => after_error(error),
        }
    }

    /// `sent_at` is the heartbeat's.
    pub fn on_committed(&mut self, sent_at: Instant, answer: Answer) -> Next {
        match answer {
            Ok(()) => self.committed_at = Some(sent_at),
            // The last commit may have been a goodbye, which must be taken back before anything is sent.
            Err(error) if self.committed_at.is_none() => return after_error(error),
            Err(_) => {}
        }
        Next::ExtendLease(sent_at + LEASE)
    }
}

fn after_error(error: Option<ResponseError>) -> Next {
    use ResponseError::*;
    match error {
        Some(RebalanceInProgress) => Next::HandOver,
        Some(UnknownMemberId | IllegalGeneration | GroupAuthorizationFailed) => Next::Stop,
        _ => Next::Wait,
    }
}
