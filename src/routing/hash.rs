//! The hashes that place a key. Changing any result here would move keys in an upgrade.

use crate::config::Hash;

/// Which of `count` places the key takes.
pub fn place(hash: Hash, key: &[u8], count: u32) -> u32 {
    match hash {
        Hash::Murmur2 => (murmur2(key) & 0x7fff_ffff) % count,
        Hash::Crc32 => crc32fast::hash(key) % count,
        // librdkafka and Sarama take the magnitude of the signed hash, where Java masks the sign bit.
        Hash::Fnv1a => (fnv1a(key) as i32).unsigned_abs() % count,
        Hash::Jump => jump(xxhash_rust::xxh64::xxh64(key, 0), count),
    }
}

fn murmur2(key: &[u8]) -> u32 {
    const M: u32 = 0x5bd1_e995;
    let (words, tail) = key.as_chunks::<4>();
    let mut hash = words
        .iter()
        .fold(0x9747_b28c ^ key.len() as u32, |hash, word| {
            let mixed = u32::from_le_bytes(*word).wrapping_mul(M);
            hash.wrapping_mul(M) ^ (mixed ^ (mixed >> 24)).wrapping_mul(M)
        });
    if !tail.is_empty() {
        hash = (hash
            ^ tail
                .iter()
                .rev()
                .fold(0, |word, &byte| word << 8 | u32::from(byte)))
        .wrapping_mul(M);
    }
    hash = (hash ^ (hash >> 13)).wrapping_mul(M);
    hash ^ (hash >> 15)
}

fn fnv1a(key: &[u8]) -> u32 {
    key.iter().fold(0x811c_9dc5, |hash, &byte| {
        (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193)
    })
}

/// Jump consistent hashing, by Lamping and Veach.
fn jump(mut state: u64, count: u32) -> u32 {
    let mut place = 0;
    let mut next = 0;
    while next < u64::from(count) {
        place = next;
        state = state
            .wrapping_mul(2_862_933_555_777_941_757)
            .wrapping_add(1);
        next = ((place + 1) as f64 * ((1u64 << 31) as f64 / ((state >> 33) + 1) as f64)) as u64;
    }
    place as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn murmur2_matches_the_vectors_of_kafka_and_librdkafka() {
        for (key, hash) in [
            ("21", 0xc5f2_f8ec),
            ("foobar", 0xd0e4_7bbe),
            ("a-little-bit-long-string", 0xc53b_1da0),
            ("a-little-bit-longer-string", 0xa768_c9c3),
            (
                "lkjh234lh9fiuh90y23oiuhsafujhadof229phr9h19h89h8",
                0xfc7d_49cd,
            ),
            ("abc", 0x1c94_221b),
            ("", 0x106e_08d9),
            ("kafka", 0xd067_cf64),
            ("giberish123456789", 0x8f55_2b0c),
            ("1234", 0x9fc9_7b14),
            ("234", 0xe7c0_09ca),
            ("34", 0x8739_30da),
            ("4", 0x5a4b_5ca1),
        ] {
            assert_eq!(murmur2(key.as_bytes()), hash, "{key}");
        }
    }

    #[test]
    fn places_of_twelve_match_the_other_clients() {
        for (key, places) in [
            ("21", [0, 4, 0]),
            ("foobar", [6, 5, 0]),
            ("abc", [3, 6, 11]),
            ("inventory.products.101", [11, 3, 1]),
        ] {
            assert_eq!(
                [Hash::Murmur2, Hash::Crc32, Hash::Fnv1a].map(|hash| place(
                    hash,
                    key.as_bytes(),
                    12
                )),
                places
            );
        }
    }

    #[test]
    fn jump_matches_the_published_algorithm() {
        assert_eq!(
            [
                jump(1, 1),
                jump(42, 57),
                jump(0xDEAD_10CC, 666),
                jump(256, 1024)
            ],
            [0, 43, 361, 520]
        );
    }
}
