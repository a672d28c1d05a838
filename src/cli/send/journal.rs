//! The state file of `--resume`: one line of JSON for each step, only ever appended to.
//!
//! A request is on disk before it is sent. Otherwise a resumed run could cut the same lines into other requests,
//! which would give them other ids.

use std::{
    collections::VecDeque,
    fs::{File, OpenOptions},
    io::{Read, Write},
    path::Path,
};

use anyhow::{Context, anyhow, bail};
use serde::{Deserialize, Serialize};

use crate::crypto;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Step {
    Started {
        run: String,
        topic: String,
        files: Vec<String>,
    },
    Sending(Request),
    /// Every line of the last request is in Kafka.
    Sent,
    /// The last request wrote nothing, so its lines may still be changed.
    Refused,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Request {
    /// The file's place among the arguments.
    pub file: usize,
    pub first_line: u64,
    pub last_line: u64,
    pub events: usize,
    pub checksum: u64,
    pub at_ms: i64,
    #[serde(skip)]
    pub is_sent: bool,
}

pub struct Journal {
    /// `None` without `--resume`.
    file: Option<File>,
    /// Part of every `Idempotency-Key`, so that another run of the same file counts as new events.
    pub run: String,
    /// The requests of earlier runs. Only the last one can be undecided.
    pub earlier: VecDeque<Request>,
}

impl Journal {
    pub fn none() -> Self {
        Self {
            file: None,
            run: const_hex::encode(crypto::random_bytes::<16>()),
            earlier: VecDeque::new(),
        }
    }

    pub fn open(path: &Path, topic: &str, files: &[String]) -> anyhow::Result<Self> {
        let mut file = OpenOptions::new()
            .read(true)
            .append(true)
            .create(true)
            .open(path)?;
        file.try_lock()
            .map_err(|_| anyhow!("another `keyway send` is using it"))?;
        let mut journal = Self::none();
        // The start is checked first, so that an input file given here by mistake is neither read whole nor cut.
        let mut content = Vec::new();
        let start = br#"{"started":"#;
        (&file).take(start.len() as u64).read_to_end(&mut content)?;
        if !start.starts_with(&content) {
            bail!("it is not a state file of `keyway send`; name a file that does not exist yet");
        }
        file.read_to_end(&mut content)?;
        // A last line without its end was being written when the process died, and its request had not left.
        let whole = content
            .iter()
            .rposition(|&byte| byte == b'\n')
            .map_or(0, |end| end + 1);
        for (index, line) in content[..whole]
            .split_inclusive(|&byte| byte == b'\n')
            .enumerate()
        {
            let step = serde_json::from_slice(line)
                .with_context(|| format!("its line {} is damaged", index + 1))?;
            journal.replay(step, topic, files)?;
        }
        file.set_len(whole as u64)?;
        journal.file = Some(file);
        if whole == 0 {
            journal.append(&Step::Started {
                run: journal.run.clone(),
                topic: topic.to_owned(),
                files: files.to_vec(),
            })?;
        }
        Ok(journal)
    }

    fn replay(
        &mut self,
        step: Step,
        wanted_topic: &str,
        wanted_files: &[String],
    ) -> anyhow::Result<()> {
        match step {
            Step::Started { run, topic, files } => {
                if topic != wanted_topic || files != wanted_files {
                    bail!(
                        "it belongs to sending {} to `{topic}`; give the same arguments, or another state file",
                        files.join(" ")
                    );
                }
                self.run = run;
            }
            Step::Sending(request) => self.earlier.push_back(request),
            Step::Sent => {
                if let Some(last) = self.earlier.back_mut() {
                    last.is_sent = true;
                }
            }
            Step::Refused => {
                self.earlier.pop_back();
            }
        }
        Ok(())
    }

    pub fn sending(&mut self, request: &Request) -> anyhow::Result<()> {
        self.append(&Step::Sending(request.clone()))?;
        if let Some(file) = &self.file {
            file.sync_data().context("cannot write the state file")?;
        }
        Ok(())
    }

    pub fn sent(&mut self) -> anyhow::Result<()> {
        self.append(&Step::Sent)
    }

    pub fn refused(&mut self) -> anyhow::Result<()> {
        self.append(&Step::Refused)
    }

    fn append(&mut self, step: &Step) -> anyhow::Result<()> {
        let Some(file) = &mut self.file else {
            return Ok(());
        };
        let mut line = serde_json::to_vec(step)?;
        line.push(b'\n');
        file.write_all(&line).context("cannot write the state file")
    }
}
