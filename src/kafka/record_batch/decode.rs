//! Reads the record batches of a Fetch response.

use bytes::{Buf, Bytes};

use super::{AFTER_LENGTH, ATTRIBUTES_AT, CHECKSUM_AT, LENGTH_AT, MAGIC, MAGIC_AT, compression};
use crate::{
    kafka::{BaseSequence, KafkaError, ProducerIdAndEpoch},
    model::BATCH_OVERHEAD,
};

/// Bits of a batch's attributes.
const CODEC: i16 = 0x07;
const TRANSACTIONAL: i16 = 0x10;
const CONTROL: i16 = 0x20;

pub struct StoredBatch {
    pub base_offset: i64,
    /// The offset after the batch, even if compaction has removed its last records.
    pub next_offset: i64,
    pub base_sequence: BaseSequence,
    attributes: i16,
    first_timestamp: i64,
    /// Decompressed.
    records: Bytes,
}

pub struct StoredRecord<'a> {
    pub offset: i64,
    /// As its producer set it.
    pub timestamp: i64,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    headers: &'a [u8],
}

impl StoredBatch {
    /// Takes the first batch off `bytes`. A broker cuts the last one of a response short, which gives `None`.
    pub fn take_from(bytes: &mut Bytes) -> Result<Option<Self>, KafkaError> {
        let Some(mut length) = bytes.get(LENGTH_AT..AFTER_LENGTH) else {
            return Ok(None);
        };
        let size = AFTER_LENGTH + length.get_u32() as usize;
        if bytes.len() < size {
            return Ok(None);
        }
        let mut batch = bytes.split_to(size);
        if size < BATCH_OVERHEAD || batch[MAGIC_AT] != MAGIC {
            return Err(KafkaError::malformed(
                "the log has a batch in a format from before Kafka 0.11",
            ));
        }
        if (&batch[CHECKSUM_AT..]).get_u32() != crc32c::crc32c(&batch[ATTRIBUTES_AT..]) {
            return Err(KafkaError::malformed(
                "a batch in the log fails its checksum",
            ));
        }
        let base_offset = (&batch[..]).get_i64();
        batch.advance(ATTRIBUTES_AT);
        let attributes = batch.get_i16();
        let last_offset_delta = batch.get_i32();
        let first_timestamp = batch.get_i64();
        batch.advance(8); // The largest timestamp.
        let producer = ProducerIdAndEpoch {
            id: batch.get_i64(),
            epoch: batch.get_i16(),
        };
        let sequence = batch.get_i32();
        batch.advance(4); // The count of records.
        let records = match attributes & CODEC {
            0 => batch,
            codec => compression::decompress(codec as usize, &batch)
                .map_err(KafkaError::malformed)?
                .into(),
        };
        Ok(Some(Self {
            base_offset,
            next_offset: base_offset + i64::from(last_offset_delta) + 1,
            base_sequence: BaseSequence { producer, sequence },
            attributes,
            first_timestamp,
            records,
        }))
    }

    pub fn is_transactional(&self) -> bool {
        self.attributes & TRANSACTIONAL != 0
    }

    /// Whether it is the marker that ends a transaction.
    pub fn is_marker(&self) -> bool {
        self.attributes & CONTROL != 0
    }

    /// The records that a consumer would see. The broker has validated them, and the checksum has held.
    pub fn records(&self) -> impl Iterator<Item = StoredRecord<'_>> {
        let mut rest = if self.is_marker() {
            &[][..]
        } else {
            &self.records[..]
        };
        std::iter::from_fn(move || {
            let mut record = take_field(&mut rest)??;
            record.split_off_first()?; // The attributes.
            let timestamp = self
                .first_timestamp
                .saturating_add(take_varint(&mut record)?);
            let offset = self.base_offset + take_varint(&mut record)?;
            let key = take_field(&mut record)?;
            let value = take_field(&mut record)?;
            take_varint(&mut record)?; // The count of headers.
            Some(StoredRecord {
                offset,
                timestamp,
                key,
                value,
                headers: record,
            })
        })
    }
}

impl<'a> StoredRecord<'a> {
    /// The value of the last header of this name.
    pub fn header(&self, wanted: &str) -> Option<&'a [u8]> {
        let named = self
            .headers()
            .filter(|(name, _)| *name == wanted.as_bytes());
        named.last()?.1
    }

    pub fn headers(&self) -> impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)> + use<'a> {
        let mut rest = self.headers;
        std::iter::from_fn(move || {
            Some((
                take_field(&mut rest)?.unwrap_or_default(),
                take_field(&mut rest)?,
            ))
        })
    }
}

/// `None` at the end of the input, and `Some(None)` for a null field.
fn take_field<'a>(rest: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match usize::try_from(take_varint(rest)?) {
        Ok(length) => rest.split_off(..length).map(Some),
        Err(_) => Some(None),
    }
}

fn take_varint(rest: &mut &[u8]) -> Option<i64> {
    let mut zigzag = 0_u64;
    for shift in (0..64).step_by(7) {
        let byte = *rest.split_off_first()?;
        zigzag |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64));
        }
    }
    None
}
