//! What becomes of an event.

use super::ErrorCode;

/// The offset of a written event whose broker did not say where it is.
pub const UNKNOWN_OFFSET: i64 = -1;

/// What a caller is told about one event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Written {
        offset: i64,
        duplicate: bool,
    },
    NotWritten(ErrorCode),
    /// Not written, since its key's event with this number did not come in time.
    Early {
        missing: i64,
    },
    Unknown(ErrorCode),
}

impl Outcome {
    pub const STATUSES: [&str; 3] = ["written", "not_written", "unknown"];

    /// An index into [`Self::STATUSES`], which run from best to worst.
    pub fn rank(self) -> usize {
        match self {
            Outcome::Written { .. } => 0,
            Outcome::NotWritten(_) | Outcome::Early { .. } => 1,
            Outcome::Unknown(_) => 2,
        }
    }

    pub fn failure(self) -> Option<ErrorCode> {
        match self {
            Outcome::Written { .. } => None,
            Outcome::Early { .. } => Some(ErrorCode::MissingPredecessor),
            Outcome::NotWritten(code) | Outcome::Unknown(code) => Some(code),
        }
    }
}

/// The result of offering one event to the replica that should write it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attempt {
    /// The replica decided, or its response was lost (`Outcome::Unknown`).
    Finished(Outcome),
    /// The replica does not own the partition. This attempt is certainly not in the log.
    NotTaken,
}

impl Attempt {
    /// What the caller will be told, given what the earlier attempts came to.
    pub fn merge(self, so_far: Outcome) -> Outcome {
        match (self, so_far) {
            (Attempt::NotTaken, _) => so_far,
            (Attempt::Finished(written @ Outcome::Written { .. }), _) => written,
            // An earlier attempt may still reach the log, so a later failure must not become `not_written`.
            (Attempt::Finished(_), Outcome::Unknown(_)) => so_far,
            (Attempt::Finished(failure), _) => failure,
        }
    }

    /// Sending an `unknown` event again could duplicate it, unless the owner can recognise it by its id.
    pub fn should_retry(self, has_id: bool) -> bool {
        match self {
            Attempt::NotTaken => true,
            // Sending more to a replica that is out of memory would only keep it so.
            Attempt::Finished(Outcome::Unknown(ErrorCode::Overloaded)) => false,
            Attempt::Finished(Outcome::Unknown(_)) => has_id,
            Attempt::Finished(_) => false,
        }
    }
}
