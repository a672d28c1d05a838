//! The rows of a delimited file, one at a time, so that a table takes no memory while it is read.

use csv::{Reader, ReaderBuilder, StringRecord};

pub struct Cells<'t> {
    text: &'t str,
    reader: Reader<&'t [u8]>,
    record: StringRecord,
}

impl<'t> Cells<'t> {
    pub fn new(text: &'t str, separator: u8) -> Self {
        let mut builder = ReaderBuilder::new();
        builder
            .has_headers(false)
            .flexible(true)
            .delimiter(separator);
        Self {
            text,
            reader: builder.from_reader(text.as_bytes()),
            record: StringRecord::new(),
        }
    }

    /// Goes to the next row that has anything in it, and says whether there is one.
    pub fn advance(&mut self) -> bool {
        // Rows of any length from valid text give no errors.
        while self.reader.read_record(&mut self.record).unwrap_or(false) {
            if self.filled().next().is_some() {
                return true;
            }
        }
        false
    }

    pub fn line(&self) -> u64 {
        // A record's position is where the blank lines before it begin.
        self.record.position().map_or(0, |position| {
            let blank = self.text[position.byte() as usize..]
                .bytes()
                .take_while(|byte| b"\r\n".contains(byte));
            position.line() + blank.filter(|&byte| byte == b'\n').count() as u64
        })
    }

    pub fn width(&self) -> usize {
        self.record.len()
    }

    pub fn get(&self, place: usize) -> &str {
        self.untrimmed(place).trim()
    }

    pub fn untrimmed(&self, place: usize) -> &str {
        self.record.get(place).unwrap_or_default()
    }

    /// The places of the cells that are not empty.
    pub fn filled(&self) -> impl Iterator<Item = usize> {
        (0..self.width()).filter(|&place| !self.get(place).is_empty())
    }

    pub fn first(&self) -> &str {
        self.filled().next().map_or("", |place| self.get(place))
    }

    /// The places of the cells that have this word in them.
    pub fn places_of(&self, word: &str) -> Vec<usize> {
        let has_word = |place: &usize| {
            self.get(*place)
                .split([' ', '_'])
                .any(|own| own.eq_ignore_ascii_case(word))
        };
        self.filled().filter(has_word).collect()
    }
}
