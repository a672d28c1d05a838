//! A validating, one-pass JSON scanner over text that is already known to be UTF-8.

use std::borrow::Cow;

use crate::model::{ErrorCode, RequestError};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    Syntax { at: usize, expected: &'static str },
    TooDeep { limit: usize },
}

impl From<Error> for RequestError {
    fn from(error: Error) -> Self {
        match error {
            Error::Syntax { at, expected } => RequestError::new(
                ErrorCode::Malformed,
                format!("invalid JSON at byte {at}: expected {expected}"),
            ),
            Error::TooDeep { limit } => RequestError::new(
                ErrorCode::TooDeep,
                format!("JSON is nested deeper than limits.depth of {limit}"),
            ),
        }
    }
}

#[derive(Clone)]
pub struct Scanner<'a> {
    text: &'a [u8],
    at: usize,
    depth: usize,
    max_depth: usize,
}

impl<'a> Scanner<'a> {
    pub fn new(text: &'a [u8], max_depth: usize) -> Self {
        Self {
            text,
            at: 0,
            depth: 0,
            max_depth,
        }
    }

    /// The next byte that is not white space.
    #[inline]
    pub fn peek(&mut self) -> Option<u8> {
        while let Some(&byte) = self.text.get(self.at) {
            if !matches!(byte, b' ' | b'\n' | b'\r' | b'\t') {
                return Some(byte);
            }
            self.at += 1;
        }
        None
    }

    #[inline]
    pub fn eat(&mut self, byte: u8) -> bool {
        let present = self.peek() == Some(byte);
        self.at += usize::from(present);
        present
    }

    /// How many bytes it has passed over.
    pub fn position(&self) -> usize {
        self.at
    }

    pub fn finish(&mut self) -> Result<(), Error> {
        self.peek()
            .map_or(Ok(()), |_| Err(self.expected("the end of the value")))
    }

    /// Runs `read` and returns the text that it passed over.
    #[inline]
    pub fn capture<E>(
        &mut self,
        read: impl FnOnce(&mut Self) -> Result<(), E>,
    ) -> Result<&'a [u8], E> {
        self.peek();
        let start = self.at;
        read(self)?;
        Ok(&self.text[start..self.at])
    }

    pub fn value(&mut self) -> Result<&'a [u8], Error> {
        self.capture(|scanner| match scanner.peek() {
            Some(b'"') => scanner.string().map(drop),
            Some(b'{') => scanner.members(|scanner, _| scanner.value().map(drop)),
            Some(b'[') => scanner.elements(|scanner| scanner.value().map(drop)),
            Some(b'-' | b'0'..=b'9') => scanner.number(),
            _ => scanner.word(),
        })
    }

    /// Reads an object. `member` gets each unescaped name and must read the value.
    #[inline]
    pub fn members<E: From<Error>>(
        &mut self,
        mut member: impl FnMut(&mut Self, Cow<'a, [u8]>) -> Result<(), E>,
    ) -> Result<(), E> {
        self.nested(*b"{}", ["an object", "`,` or `}`"], |scanner| {
            if scanner.peek() != Some(b'"') {
                return Err(scanner.expected("a member name in double quotes").into());
            }
            let start = scanner.at;
            let escaped = scanner.string()?;
            let quoted = &scanner.text[start..scanner.at];
            let plain = Cow::Borrowed(&quoted[1..quoted.len() - 1]);
            let name = if escaped {
                super::scalar(quoted).unwrap_or(plain)
            } else {
                plain
            };
            if !scanner.eat(b':') {
                return Err(scanner.expected("`:`").into());
            }
            member(scanner, name)
        })
    }

    /// Reads an array. `element` must read one value.
    #[inline]
    pub fn elements<E: From<Error>>(
        &mut self,
        element: impl FnMut(&mut Self) -> Result<(), E>,
    ) -> Result<(), E> {
        self.nested(*b"[]", ["an array", "`,` or `]`"], element)
    }

    #[inline]
    fn nested<E: From<Error>>(
        &mut self,
        [open, close]: [u8; 2],
        [kind, separator]: [&'static str; 2],
        mut item: impl FnMut(&mut Self) -> Result<(), E>,
    ) -> Result<(), E> {
        if !self.eat(open) {
            return Err(self.expected(kind).into());
        }
        self.depth += 1;
        if self.depth > self.max_depth {
            return Err(Error::TooDeep {
                limit: self.max_depth,
            }
            .into());
        }
        if !self.eat(close) {
            item(self)?;
            while self.eat(b',') {
                item(self)?;
            }
            if !self.eat(close) {
                return Err(self.expected(separator).into());
            }
        }
        self.depth -= 1;
        Ok(())
    }

    /// Passes over a string and says whether it holds an escape.
    #[inline]
    fn string(&mut self) -> Result<bool, Error> {
        self.at += 1;
        let mut escaped = false;
        loop {
            self.skip_ordinary_text();
            match self.text.get(self.at) {
                Some(b'"') => {
                    self.at += 1;
                    return Ok(escaped);
                }
                Some(b'\\') => {
                    escaped = true;
                    self.at += match &self.text[self.at + 1..] {
                        [b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => 2,
                        [b'u', a, b, c, d, ..]
                            if [a, b, c, d].iter().all(|digit| digit.is_ascii_hexdigit()) =>
                        {
                            6
                        }
                        _ => return Err(self.expected("a valid escape")),
                    };
                }
                Some(0x20..) => self.at += 1,
                _ => {
                    return Err(
                        self.expected("a closing quote; line breaks and tabs must be escaped")
                    );
                }
            }
        }
    }

    /// Advances eight bytes at a time to a quote, a backslash or a control character.
    #[inline]
    fn skip_ordinary_text(&mut self) {
        const ONES: u64 = u64::MAX / 255;
        let mut at = self.at;
        while let Some(chunk) = self.text[at..].first_chunk::<8>() {
            let word = u64::from_le_bytes(*chunk);
            let below = |word: u64, bound: u64| word.wrapping_sub(ONES * bound) & !word;
            let equal = |byte: u8| below(word ^ (ONES * u64::from(byte)), 1);
            let special = (equal(b'"') | equal(b'\\') | below(word, 0x20)) & (ONES << 7);
            if special != 0 {
                at += special.trailing_zeros() as usize / 8;
                break;
            }
            // A step that does not depend on the bytes lets the processor start on the next word at once.
            at += 8;
            // Names and most values have ended within two words. Only a longer text is worth the wider steps.
            if at == self.at + 16 {
                at += ordinary_blocks(&self.text[at..]);
            }
        }
        self.at = at;
    }

    fn number(&mut self) -> Result<(), Error> {
        self.one_of(b"-");
        if !self.one_of(b"0") {
            self.digits()?;
        }
        if self.one_of(b".") {
            self.digits()?;
        }
        if self.one_of(b"eE") {
            self.one_of(b"+-");
            self.digits()?;
        }
        Ok(())
    }

    #[inline]
    fn one_of(&mut self, bytes: &[u8]) -> bool {
        let present = self
            .text
            .get(self.at)
            .is_some_and(|byte| bytes.contains(byte));
        self.at += usize::from(present);
        present
    }

    fn digits(&mut self) -> Result<(), Error> {
        let count = self.text[self.at..]
            .iter()
            .take_while(|byte| byte.is_ascii_digit())
            .count();
        self.at += count;
        if count == 0 {
            Err(self.expected("a digit"))
        } else {
            Ok(())
        }
    }

    fn word(&mut self) -> Result<(), Error> {
        let word = ["true", "false", "null"]
            .into_iter()
            .find(|word| self.text[self.at..].starts_with(word.as_bytes()));
        self.at += word.ok_or_else(|| self.expected("a value"))?.len();
        Ok(())
    }

    pub fn expected(&self, expected: &'static str) -> Error {
        Error::Syntax {
            at: self.at,
            expected,
        }
    }
}

/// How many bytes at the start lie in whole blocks without a quote, a backslash or a control character.
#[inline]
fn ordinary_blocks(text: &[u8]) -> usize {
    const BLOCK: usize = 32;
    // With no branch inside a block, the compiler tests all its bytes at once.
    let is_ordinary = |block: &&[u8; BLOCK]| {
        let special = |byte: &u8| (*byte == b'"') | (*byte == b'\\') | (*byte < 0x20);
        !block
            .iter()
            .fold(false, |found, byte| found | special(byte))
    };
    BLOCK * text.as_chunks().0.iter().take_while(is_ordinary).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_special_byte_is_missed_anywhere_in_a_long_string() {
        for before in 0..120 {
            let read = |special: &str| {
                let text = format!("\"{}{special}{}\"", "a".repeat(before), "é".repeat(40));
                let value = Scanner::new(text.as_bytes(), 1).value();
                value.ok().map(<[u8]>::len)
            };
            assert_eq!(read("\""), Some(before + 2));
            assert_eq!(read("\\\""), Some(before + 84));
            assert_eq!(read("\\x"), None);
            assert_eq!(read("\u{1f}"), None);
        }
    }
}
