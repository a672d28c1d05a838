//! What real senders send and real people export, on the in-memory broker.

mod bodies;
mod changes;
mod files;
mod senders;
