//! The lines of one request.

use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_64;

use super::lines::Line;

pub struct Batch {
    pub lines: Vec<Line>,
    pub body: Bytes,
    pub checksum: u64,
}

impl Batch {
    pub fn new(lines: Vec<Line>) -> Self {
        let mut body = Vec::with_capacity(lines.iter().map(|line| line.json.len() + 1).sum());
        for line in &lines {
            body.extend_from_slice(&line.json);
            body.push(b'\n');
        }
        Self {
            lines,
            checksum: xxh3_64(&body),
            body: body.into(),
        }
    }

    pub fn as_records(&self) -> Vec<u8> {
        let lines = Vec::from_iter(self.lines.iter().map(|line| &line.json[..]));
        [br#"{"records":["#, &lines.join(&b',')[..], b"]}"].concat()
    }

    pub fn first_line(&self) -> u64 {
        self.lines.first().map_or(0, |line| line.number)
    }

    pub fn last_line(&self) -> u64 {
        self.lines.last().map_or(0, |line| line.number)
    }
}

/// Ascending line numbers as `line 3` or `lines 3-7, 9`.
pub fn describe_lines(numbers: impl IntoIterator<Item = u64>) -> String {
    let numbers: Vec<_> = numbers.into_iter().collect();
    let runs: Vec<_> = numbers
        .chunk_by(|before, after| before + 1 == *after)
        .map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        })
        .collect();
    let noun = if numbers.len() == 1 { "line" } else { "lines" };
    format!("{noun} {}", runs.join(", "))
}
