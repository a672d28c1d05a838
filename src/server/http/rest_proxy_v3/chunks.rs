//! Cuts a stream of JSON objects into whole records, however its bytes arrive.

use bytes::{Buf, Bytes, BytesMut};

use crate::{
    config::Limits,
    json::Scanner,
    model::{RequestError, reject},
    text,
};

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

#[derive(Default)]
pub struct Cutter {
    buffer: BytesMut,
    /// How much of the buffer has been looked at, so that a record that trickles in is not read again and again.
    seen: usize,
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
}

impl Cutter {
    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    /// Lets go of the room that earlier records took, which the buffer would keep for as long as the stream lasts.
    pub fn shrink(&mut self) {
        let rest = if self.seen == 0 {
            self.buffer.trim_ascii_start()
        } else {
            &self.buffer
        };
        self.buffer = BytesMut::from(rest);
    }

    /// The bytes of records that have not been given out.
    pub fn buffered(&self) -> usize {
        self.buffer.len()
    }

    /// The next record, if it is complete. After an error, nobody can tell where the following one begins.
    pub fn next(&mut self, limits: &Limits) -> Result<Option<Bytes>, RequestError> {
        if self.seen == 0 {
            self.buffer.advance(
                self.buffer.len() - text::without_bom(&self.buffer).trim_ascii_start().len(),
            );
            match self.buffer.first() {
                None => return Ok(None),
                Some(b'{') => {}
                Some(_) if BYTE_ORDER_MARK.starts_with(&self.buffer) => return Ok(None),
                Some(_) => reject!(
                    Malformed,
                    "a stream is JSON objects in UTF-8, one after another, with no array or commas around them"
                ),
            }
        }
        let end = self.find_end();
        let limit = limits.body.0;
        if self.seen > limit {
            reject!(
                BodyTooLarge,
                "a record is over limits.body of {limit} bytes"
            );
        }
        let Some(end) = end else {
            return Ok(None);
        };
        self.seen = 0;
        let record = self.buffer.split_to(end).freeze();
        if let Err(why) = text::utf8(&record) {
            reject!(Malformed, "a record {why}");
        }
        Scanner::new(&record, limits.depth).value()?;
        Ok(Some(record))
    }

    fn find_end(&mut self) -> Option<usize> {
        while let Some(&byte) = self.buffer.get(self.seen) {
            self.seen += 1;
            match byte {
                _ if self.is_escaped => self.is_escaped = false,
                b'\\' if self.is_in_string => self.is_escaped = true,
                b'"' => self.is_in_string = !self.is_in_string,
                // No string holds one, so the record is broken. Ending it here reports that at once.
                b'\n' if self.is_in_string => return Some(self.seen),
                _ if self.is_in_string => {}
                b'{' => self.depth += 1,
                b'}' => {
                    self.depth -= 1;
                    if self.depth == 0 {
                        return Some(self.seen);
                    }
                }
                _ => {}
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_are_the_same_wherever_the_bytes_are_cut() {
        let records = [r#"{"a":"}\"{"}"#, "{}", r#"{"b":{"c":["\\"]}}"#];
        let stream = format!("\u{feff}{}\r\n{}{} ", records[0], records[1], records[2]);
        for size in 1..stream.len() {
            let mut cutter = Cutter::default();
            let mut found = Vec::new();
            for piece in stream.as_bytes().chunks(size) {
                cutter.push(piece);
                while let Some(record) = cutter.next(&Limits::default()).unwrap() {
                    found.push(record);
                }
            }
            assert_eq!(found, records, "{size}");
            assert_eq!(cutter.buffered(), 0);
        }
    }
}
