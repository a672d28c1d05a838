//! A wave as one Kafka record batch (format 2), written straight from the requests' bodies.
//!
//! kafka-protocol's encoder would first need an owned record, with a map of headers, for each event.

use std::io::Write;

use bytes::{BufMut, Bytes};
use lz4_flex::frame::{BlockSize, FrameEncoder, FrameInfo};

use super::BaseSequence;
use crate::{
    config::Compression,
    model::{BATCH_OVERHEAD, Event, Events},
};

/// Where the header's fields begin.
const LENGTH: usize = 8;
const CHECKSUM: usize = 17;
const ATTRIBUTES: usize = 21;
const TRANSACTIONAL: u8 = 0x10;

#[derive(Clone, Copy)]
pub struct Record<'a> {
    pub batch: &'a Events,
    pub event: &'a Event,
    /// Headers of the gateway's own, after the event's.
    pub added: &'a [(&'static str, Vec<u8>)],
}

/// A batch that still lacks its compression, length and checksum.
pub struct Draft {
    bytes: Vec<u8>,
}

impl Draft {
    /// An event without a timestamp gets `now_ms`.
    pub fn new<'a>(
        numbering: BaseSequence,
        now_ms: i64,
        records: impl Iterator<Item = Record<'a>> + Clone,
    ) -> Self {
        let time = |record: &Record| {
            if record.event.timestamp == 0 {
                now_ms
            } else {
                record.event.timestamp
            }
        };
        let first_time = records.clone().next().map_or(now_ms, |first| time(&first));
        let (count, size, max_time) =
            records
                .clone()
                .fold((0, BATCH_OVERHEAD, first_time), |sums, record| {
                    (
                        sums.0 + 1,
                        sums.1 + record.event.wire_size(),
                        sums.2.max(time(&record)),
                    )
                });
        let mut bytes = Vec::with_capacity(size);
        // The broker gives the offset and the leader's epoch.
        bytes.put_bytes(0, LENGTH + 4);
        bytes.put_i32(-1);
        bytes.put_u8(2);
        bytes.put_bytes(0, 4 + 2);
        bytes.put_i32(count - 1);
        bytes.put_i64(first_time);
        bytes.put_i64(max_time);
        bytes.put_i64(numbering.identity.id);
        bytes.put_i16(numbering.identity.epoch);
        bytes.put_i32(numbering.first);
        bytes.put_i32(count);
        for (place, record) in records.enumerate() {
            put_record(
                &mut bytes,
                record,
                place as i64,
                time(&record).wrapping_sub(first_time),
            );
        }
        Self { bytes }
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    pub fn seal(self, (codec, level): (Compression, Option<u32>), is_transactional: bool) -> Bytes {
        let mut bytes = self.bytes;
        let (mut attributes, records) = (
            if is_transactional { TRANSACTIONAL } else { 0 },
            &bytes[BATCH_OVERHEAD..],
        );
        // A batch that grew could pass the topic's limit, which it was cut to fit.
        if let Some((code, packed)) =
            compress(codec, level, records).filter(|(_, packed)| packed.len() < records.len())
        {
            attributes |= code;
            bytes.truncate(BATCH_OVERHEAD);
            bytes.extend(packed);
        }
        bytes[ATTRIBUTES + 1] = attributes;
        let (length, checksum) = (
            (bytes.len() - LENGTH - 4) as u32,
            crc32c::crc32c(&bytes[ATTRIBUTES..]),
        );
        bytes[LENGTH..][..4].copy_from_slice(&length.to_be_bytes());
        bytes[CHECKSUM..][..4].copy_from_slice(&checksum.to_be_bytes());
        bytes.into()
    }
}

/// Kafka's number for the codec, and the compressed bytes.
fn compress(codec: Compression, level: Option<u32>, records: &[u8]) -> Option<(u8, Vec<u8>)> {
    Some(match codec {
        Compression::None => return None,
        Compression::Gzip => {
            let level = level
                .map(|level| flate2::Compression::new(level.min(9)))
                .unwrap_or_default();
            let mut encoder = flate2::write::GzEncoder::new(Vec::new(), level);
            (
                1,
                encoder
                    .write_all(records)
                    .and_then(|()| encoder.finish())
                    .ok()?,
            )
        }
        Compression::Snappy => (2, snap::raw::Encoder::new().compress_vec(records).ok()?),
        Compression::Lz4 => {
            let mut encoder = FrameEncoder::with_frame_info(
                FrameInfo::new().block_size(BlockSize::Max64KB),
                Vec::new(),
            );
            encoder.write_all(records).ok()?;
            (3, encoder.finish().ok()?)
        }
        Compression::Zstd => (
            4,
            zstd::bulk::compress(records, level.unwrap_or(3) as i32).ok()?,
        ),
    })
}

fn put_record(
    out: &mut Vec<u8>,
    Record {
        batch,
        event,
        added,
    }: Record,
    place: i64,
    delay: i64,
) {
    let (key, value, header_count) = (
        batch.key(event),
        batch.value(event),
        event.headers.len as usize + added.len(),
    );
    let headers = || {
        batch.headers(event).chain(
            added
                .iter()
                .map(|(name, value)| (name.as_bytes(), Some(&value[..]))),
        )
    };
    let field_size = |field: Option<&[u8]>| {
        field.map_or(1, |bytes| varint_size(bytes.len() as i64) + bytes.len())
    };
    let numbers = 1 + varint_size(delay) + varint_size(place) + varint_size(header_count as i64);
    let headers_size: usize = headers()
        .map(|(name, value)| field_size(Some(name)) + field_size(value))
        .sum();
    put_varint(
        out,
        (numbers + field_size(key) + field_size(value) + headers_size) as i64,
    );
    out.push(0);
    put_varint(out, delay);
    put_varint(out, place);
    put_field(out, key);
    put_field(out, value);
    put_varint(out, header_count as i64);
    headers().for_each(|(name, value)| {
        put_field(out, Some(name));
        put_field(out, value);
    });
}

fn put_field(out: &mut Vec<u8>, field: Option<&[u8]>) {
    put_varint(out, field.map_or(-1, |bytes| bytes.len() as i64));
    out.extend_from_slice(field.unwrap_or_default());
}

fn zigzag(number: i64) -> u64 {
    ((number << 1) ^ (number >> 63)) as u64
}

fn varint_size(number: i64) -> usize {
    (zigzag(number) | 1).ilog2() as usize / 7 + 1
}

fn put_varint(out: &mut Vec<u8>, number: i64) {
    let mut rest = zigzag(number);
    while rest >= 0x80 {
        out.push(rest as u8 | 0x80);
        rest >>= 7;
    }
    out.push(rest as u8);
}

#[cfg(test)]
mod tests {
    use kafka_protocol::records::RecordBatchDecoder;

    use super::{super::ProducerIdAndEpoch, *};
    use crate::model::Span;

    #[test]
    fn another_decoder_reads_every_field_and_the_size_stays_within_what_lanes_assume() {
        let numbering = BaseSequence {
            identity: ProducerIdAndEpoch {
                source: 0,
                id: 7,
                epoch: 3,
            },
            first: 40,
        };
        for seed in 0..200 {
            let (mut rng, mut batch) = (fastrand::Rng::with_seed(seed), Events::default());
            let field = |rng: &mut fastrand::Rng| {
                rng.choice([None, Some(0), Some(63), Some(64), Some(8192)])
                    .unwrap()
                    .map(|size| vec![rng.u8(..); size])
            };
            for _ in 0..rng.usize(1..80) {
                let headers = Span {
                    start: batch.headers.len() as u32,
                    len: rng.u32(..3),
                };
                (0..headers.len).for_each(|name| {
                    batch.push_header(&[b'a' + name as u8], field(&mut rng).as_deref())
                });
                let [key, value] =
                    [(); 2].map(|()| field(&mut rng).map(|bytes| batch.intern(&bytes)));
                let timestamp = rng.choice([0, 1, 1 << 30]).unwrap();
                batch.push(Event {
                    key,
                    value,
                    headers,
                    timestamp,
                    ..Event::default()
                });
            }
            let draft = Draft::new(
                numbering,
                99,
                batch.list.iter().map(|event| Record {
                    batch: &batch,
                    event,
                    added: &[],
                }),
            );
            assert!(
                draft.size()
                    <= BATCH_OVERHEAD + batch.list.iter().map(Event::wire_size).sum::<usize>()
            );
            let read = RecordBatchDecoder::decode(&mut draft.seal((Compression::None, None), true))
                .unwrap()
                .records;
            assert_eq!(read.len(), batch.list.len());
            for (place, (record, event)) in read.iter().zip(&batch.list).enumerate() {
                assert_eq!(
                    (record.key.as_deref(), record.value.as_deref()),
                    (batch.key(event), batch.value(event))
                );
                assert_eq!(
                    record.timestamp,
                    if event.timestamp == 0 {
                        99
                    } else {
                        event.timestamp
                    }
                );
                assert_eq!(
                    (record.producer_id, record.producer_epoch, record.sequence),
                    (7, 3, 40 + place as i32)
                );
                let headers = record
                    .headers
                    .iter()
                    .map(|(name, value)| (name.as_bytes(), value.as_deref()));
                assert!(
                    record.transactional && headers.eq(batch.headers(event)),
                    "seed {seed}"
                );
            }
        }
    }

    #[test]
    fn a_batch_is_compressed_only_where_that_makes_it_smaller() {
        let numbering = BaseSequence {
            identity: ProducerIdAndEpoch {
                source: 0,
                id: 7,
                epoch: 3,
            },
            first: 0,
        };
        let mut rng = fastrand::Rng::with_seed(1);
        let noise: Vec<_> = (0..5000).map(|_| rng.u8(..)).collect();
        for (codec, code) in [
            Compression::Gzip,
            Compression::Snappy,
            Compression::Lz4,
            Compression::Zstd,
        ]
        .into_iter()
        .zip(1..)
        {
            for (value, code) in [(&[b'x'; 5000][..], code), (&noise, 0)] {
                let mut batch = Events::default();
                let event = &Event {
                    value: Some(batch.intern(value)),
                    ..Event::default()
                };
                let draft = Draft::new(
                    numbering,
                    1,
                    std::iter::once(Record {
                        batch: &batch,
                        event,
                        added: &[],
                    }),
                );
                let (plain, sealed) = (draft.size(), draft.seal((codec, None), false));
                assert_eq!(
                    (sealed[ATTRIBUTES + 1], sealed.len() < plain),
                    (code, code != 0)
                );
            }
        }
    }
}
