//! Kafka's record batch, format 2.
//!
//! The `kafka-protocol` crate's own records each own a map of headers. That costs an allocation a record, and it
//! loses repeated header names.

mod compression;
mod decode;
mod encode;
#[cfg(test)]
mod tests;

pub use self::{
    decode::{StoredBatch, StoredRecord},
    encode::BatchRecords,
};

/// Where the header's fields begin.
const LENGTH_AT: usize = 8;
const MAGIC_AT: usize = 16;
const CHECKSUM_AT: usize = 17;
const ATTRIBUTES_AT: usize = 21;
/// The length counts the bytes after its own field.
const AFTER_LENGTH: usize = LENGTH_AT + 4;
const MAGIC: u8 = 2;
