//! The content of a lookup table. It is kept compressed, since it is needed again only when a routing is stored.

use std::io::Read;

use xxhash_rust::xxh3::xxh3_128;

pub const MAX_TABLE_BYTES: usize = 256 << 20;

#[derive(Debug)]
pub struct TableFile {
    /// Of the content.
    pub hash: String,
    pub bytes: usize,
    /// One zstd frame.
    pub compressed: Vec<u8>,
}

impl TableFile {
    pub fn new(content: &[u8]) -> Self {
        let mut compressed = zstd::encode_all(content, 1).expect("memory can be written");
        compressed.shrink_to_fit();
        Self {
            hash: format!("{:032x}", xxh3_128(content)),
            bytes: content.len(),
            compressed,
        }
    }

    pub fn content(&self) -> Result<Vec<u8>, String> {
        let mut content = Vec::with_capacity(self.bytes.min(MAX_TABLE_BYTES));
        let read = zstd::Decoder::with_buffer(&self.compressed[..]).and_then(|decoder| {
            decoder
                .take(MAX_TABLE_BYTES as u64)
                .read_to_end(&mut content)
        });
        read.map(|_| content)
            .map_err(|error| format!("the stored table is damaged: {error}"))
    }
}
