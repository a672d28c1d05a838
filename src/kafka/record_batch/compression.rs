//! The codecs of a record batch.

use std::io::{self, Read, Write};

use bytes::Buf;
use lz4_flex::frame::{BlockSize, FrameDecoder, FrameEncoder, FrameInfo};

use crate::config::Compression;

/// In the order of Kafka's numbers for them.
const CODECS: [Compression; 5] = [
    Compression::None,
    Compression::Gzip,
    Compression::Snappy,
    Compression::Lz4,
    Compression::Zstd,
];
/// The Java client frames its snappy blocks: this, two version numbers, and then each block behind its length.
const XERIAL_MAGIC: &[u8] = b"\x82SNAPPY\0";
const XERIAL_HEADER_BYTES: usize = 16;

pub fn codec_number(codec: Compression) -> u8 {
    CODECS.iter().position(|known| *known == codec).unwrap_or(0) as u8
}

pub fn compress(codec: Compression, level: Option<u32>, records: &[u8]) -> io::Result<Vec<u8>> {
    match codec {
        Compression::None => Ok(records.to_vec()),
        Compression::Gzip => {
            let level = level
                .map(|level| flate2::Compression::new(level.min(9)))
                .unwrap_or_default();
            let mut encoder = flate2::write::GzEncoder::new(Vec::new(), level);
            encoder.write_all(records)?;
            encoder.finish()
        }
        Compression::Snappy => Ok(snap::raw::Encoder::new().compress_vec(records)?),
        Compression::Lz4 => {
            let mut encoder = FrameEncoder::with_frame_info(
                FrameInfo::new().block_size(BlockSize::Max64KB),
                Vec::new(),
            );
            encoder.write_all(records)?;
            Ok(encoder.finish()?)
        }
        Compression::Zstd => zstd::bulk::compress(records, level.unwrap_or(3) as i32),
    }
}

pub fn decompress(codec_number: usize, packed: &[u8]) -> io::Result<Vec<u8>> {
    let mut reader: Box<dyn Read> = match CODECS.get(codec_number) {
        Some(Compression::None) => Box::new(packed),
        Some(Compression::Gzip) => Box::new(flate2::bufread::MultiGzDecoder::new(packed)),
        Some(Compression::Snappy) => return decompress_snappy(packed),
        Some(Compression::Lz4) => Box::new(FrameDecoder::new(packed)),
        Some(Compression::Zstd) => Box::new(zstd::Decoder::with_buffer(packed)?),
        None => {
            return Err(io::Error::other(format!(
                "a batch has the unknown codec {codec_number}"
            )));
        }
    };
    let mut records = Vec::new();
    reader.read_to_end(&mut records)?;
    Ok(records)
}

fn decompress_snappy(packed: &[u8]) -> io::Result<Vec<u8>> {
    let mut decoder = snap::raw::Decoder::new();
    if !packed.starts_with(XERIAL_MAGIC) {
        return Ok(decoder.decompress_vec(packed)?);
    }
    let mut rest = packed.get(XERIAL_HEADER_BYTES..).unwrap_or_default();
    let mut records = Vec::new();
    while !rest.is_empty() {
        let length = rest.try_get_u32()? as usize;
        let block = rest
            .split_off(..length)
            .ok_or(io::ErrorKind::UnexpectedEof)?;
        records.extend(decoder.decompress_vec(block)?);
    }
    Ok(records)
}
