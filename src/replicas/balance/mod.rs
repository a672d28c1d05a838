//! Evens the load of a balanced topic, in rounds. Each round is an ordinary move, so only its planning is here.

pub mod core;
