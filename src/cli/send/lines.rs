//! Reads NDJSON on a thread of its own, a bounded way ahead of what is being sent.

use std::{
    collections::VecDeque,
    io::{BufRead, BufReader, Read},
    thread,
};

use anyhow::{Context, anyhow, bail};
use flate2::bufread::MultiGzDecoder;
use tokio::sync::mpsc;

use super::{Content, kcat};
use crate::{json, model::quote, text};

/// The default of `limits.body`. Kafka's own default limit for a record is far lower.
const MAX_LINE_BYTES: u64 = 16 << 20;
const CHUNK_BYTES: usize = 256 << 10;
const CHUNK_LINES: usize = 2500;
const CHUNKS_AHEAD: usize = 6;
const IS_ARRAY: &str = "it is a JSON array, which would be stored as one record; put each event on a line of its own, as `jq -c '.[]'` does";
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

pub type Source = Box<dyn Read + Send>;
type Chunk = anyhow::Result<Vec<Line>>;

pub struct Line {
    /// As an editor counts it: from 1, blank lines included.
    pub number: u64,
    pub json: Vec<u8>,
}

pub struct Lines {
    chunks: mpsc::Receiver<Chunk>,
    ready: VecDeque<Line>,
    /// A bad line is reported only once every line before it has been taken.
    error: Option<anyhow::Error>,
}

impl Lines {
    pub fn read(source: Source, content: Content) -> Self {
        let (sender, chunks) = mpsc::channel(CHUNKS_AHEAD);
        thread::spawn(move || {
            let mut chunk = Vec::new();
            let result = read_all(source, content, &mut chunk, &sender);
            sender.blocking_send(Ok(chunk)).ok();
            if let Err(error) = result {
                sender.blocking_send(Err(error)).ok();
            }
        });
        Self {
            chunks,
            ready: VecDeque::new(),
            error: None,
        }
    }

    /// Waits for one line, and adds those that have been read already. It is empty at the end of the input.
    pub async fn take(&mut self, max_lines: usize, max_bytes: usize) -> anyhow::Result<Vec<Line>> {
        let Some(first) = self.next().await? else {
            return Ok(Vec::new());
        };
        let mut bytes = first.json.len();
        let mut lines = vec![first];
        while lines.len() < max_lines {
            if self.ready.is_empty()
                && let Ok(chunk) = self.chunks.try_recv()
            {
                self.receive(chunk);
            }
            let Some(line) = self
                .ready
                .pop_front_if(|line| bytes + line.json.len() < max_bytes)
            else {
                break;
            };
            bytes += line.json.len() + 1;
            lines.push(line);
        }
        Ok(lines)
    }

    /// The next `count` lines, or all that are left.
    pub async fn take_exactly(&mut self, count: usize) -> anyhow::Result<Vec<Line>> {
        let mut lines = Vec::new();
        while lines.len() < count
            && let Some(line) = self.next().await?
        {
            lines.push(line);
        }
        Ok(lines)
    }

    pub fn put_back(&mut self, lines: Vec<Line>) {
        for line in lines.into_iter().rev() {
            self.ready.push_front(line);
        }
    }

    pub async fn next(&mut self) -> anyhow::Result<Option<Line>> {
        while self.ready.is_empty()
            && let Some(chunk) = self.chunks.recv().await
        {
            self.receive(chunk);
        }
        match self.ready.pop_front() {
            Some(line) => Ok(Some(line)),
            None => self.error.take().map_or(Ok(None), Err),
        }
    }

    fn receive(&mut self, chunk: Chunk) {
        match chunk {
            Ok(lines) => self.ready.extend(lines),
            Err(error) => self.error = Some(error),
        }
    }
}

/// The lines that it has not passed on yet are left in `chunk`.
fn read_all(
    source: Source,
    content: Content,
    chunk: &mut Vec<Line>,
    sender: &mpsc::Sender<Chunk>,
) -> anyhow::Result<()> {
    let mut source = BufReader::with_capacity(CHUNK_BYTES, source);
    if source.fill_buf()?.starts_with(&GZIP_MAGIC) {
        source = BufReader::with_capacity(CHUNK_BYTES, Box::new(MultiGzDecoder::new(source)));
    }
    if let Some(encoding) = text::wide_encoding(source.fill_buf()?) {
        bail!("line 1: the input is {encoding}; save it as UTF-8");
    }
    let mut raw = Vec::new();
    let mut count = 0;
    for number in 1.. {
        raw.clear();
        let length = (&mut source)
            .take(MAX_LINE_BYTES + 1)
            .read_until(b'\n', &mut raw)
            .with_context(|| format!("line {number}"))?;
        if length == 0 {
            break;
        }
        let line =
            parse(number, &raw, content, count == 0).with_context(|| format!("line {number}"))?;
        count += usize::from(line.is_some());
        chunk.extend(line);
        // It waits until a second line shows that it is an event, and not the list of all of them.
        if count == 1
            && chunk
                .first()
                .is_some_and(|first| first.json.starts_with(b"["))
        {
            continue;
        }
        // The next read may wait for a slow pipe, and the lines before it must not wait too.
        let would_read = !source.buffer().contains(&b'\n');
        if (would_read || chunk.len() >= CHUNK_LINES) && !chunk.is_empty() {
            sender
                .blocking_send(Ok(std::mem::take(chunk)))
                .map_err(|_| anyhow!("stopped"))?;
        }
    }
    if count == 1
        && let Some(array) = chunk.pop_if(|only| only.json.starts_with(b"["))
    {
        bail!("line {}: {IS_ARRAY}", array.number);
    }
    Ok(())
}

/// `None` for a blank line.
fn parse(
    number: u64,
    raw: &[u8],
    content: Content,
    is_first: bool,
) -> anyhow::Result<Option<Line>> {
    if raw.len() as u64 > MAX_LINE_BYTES {
        bail!("it is longer than {} MiB", MAX_LINE_BYTES >> 20);
    }
    // Files that were joined with `cat` have a byte order mark where each of them began.
    let line = text::without_bom(raw).trim_ascii();
    if line.is_empty() {
        return Ok(None);
    }
    if (is_first || content == Content::Records)
        && let Some(envelope) = kcat::envelope(line)
    {
        if content == Content::Events {
            bail!(
                "it is a record as `kcat -J` prints it, and would be stored whole as a value; add --records"
            );
        }
        return Ok(Some(Line {
            number,
            json: kcat::record(&envelope)?,
        }));
    }
    text::utf8(line).map_err(|cause| anyhow!(cause))?;
    if !json::is_value(line) {
        bail!(
            "{} is not one JSON value; each event must be on a line of its own, as `jq -c` prints it",
            quote(line)
        );
    }
    if content == Content::Records && !line.starts_with(b"{") {
        bail!(
            "it is {}; with --records, each line is one record's object",
            json::kind(line)
        );
    }
    if line
        .strip_prefix(b"[")
        .is_some_and(|items| items.trim_ascii_start().starts_with(b"{"))
    {
        bail!(IS_ARRAY);
    }
    Ok(Some(Line {
        number,
        json: line.to_vec(),
    }))
}
