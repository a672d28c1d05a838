//! Errors in a configuration file, each tied to a line.

use std::{
    collections::HashMap,
    fmt::{self, Display},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::table_file::{MAX_TABLE_BYTES, TableFile};

/// The path of a setting, such as `topics.orders.key`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct At(Vec<String>);

impl At {
    pub fn top(name: &str) -> Self {
        Self::default().to(name)
    }

    pub fn topic(name: &str) -> Self {
        Self::top("topics").to(name)
    }

    pub fn to(&self, step: impl Display) -> Self {
        Self(self.0.iter().cloned().chain([step.to_string()]).collect())
    }

    pub(super) fn steps(&self) -> &[String] {
        &self.0
    }
}

/// A file as it was just before it was read, symlinks followed.
#[derive(Clone, Debug, PartialEq)]
pub struct Input {
    path: PathBuf,
    stamp: Option<(u64, u64, i64, i64)>,
}

impl Input {
    fn new(path: &Path) -> Self {
        let stamp = std::fs::metadata(path)
            .ok()
            .map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec()));
        Self {
            path: path.to_owned(),
            stamp,
        }
    }

    pub fn as_now(&self) -> Self {
        Self::new(&self.path)
    }
}

/// Collects what is wrong with one file, and remembers the other files that it names.
#[derive(Clone, Debug, Default)]
pub struct ConfigErrors {
    file: PathBuf,
    found: Vec<(usize, String)>,
    pub(super) lines: HashMap<At, usize>,
    /// Settings that could not be read. What follows from their absence is not worth a second message.
    pub(super) dropped: Vec<At>,
    /// Every file whose change calls for a reload.
    pub inputs: Vec<Input>,
    /// The content of each lookup table, by its path as the file writes it.
    tables: HashMap<PathBuf, Arc<TableFile>>,
    /// Set for settings that come from Kafka, which must never make the gateway read a local file.
    is_from_fleet: bool,
}

impl ConfigErrors {
    pub fn new(file: &Path) -> Self {
        Self {
            file: file.to_owned(),
            inputs: vec![Input::new(file)],
            ..Self::default()
        }
    }

    /// For settings that come with their lookup tables.
    pub fn with_tables(origin: &str, tables: HashMap<PathBuf, Arc<TableFile>>) -> Self {
        Self {
            file: origin.into(),
            tables,
            is_from_fleet: true,
            ..Self::default()
        }
    }

    pub fn add(&mut self, at: &At, message: impl Display) {
        if self
            .dropped
            .iter()
            .any(|dropped| at.0.starts_with(&dropped.0))
        {
            return;
        }
        let line = (0..=at.0.len())
            .rev()
            .find_map(|len| self.lines.get(&At(at.0[..len].to_vec())));
        let separator = if at.0.is_empty() { "" } else { ": " };
        self.add_at_line(
            line.copied().unwrap_or(1),
            format!("{}{separator}{message}", at.0.join(".")),
        );
    }

    pub(super) fn add_at_line(&mut self, line: usize, message: String) {
        let error = (line, message);
        if !self.found.contains(&error) {
            self.found.insert(
                self.found.partition_point(|(earlier, _)| *earlier <= line),
                error,
            );
        }
    }

    /// An error in a setting that may not mean what its author thinks. A routing from the fleet topic has placed keys
    /// by one reading, and must go on doing so.
    pub fn add_unless_in_force(&mut self, at: &At, message: impl Display) {
        if !self.is_from_fleet {
            self.add(at, message);
        }
    }

    /// Records the error, if there is one.
    pub fn ok<T>(&mut self, at: &At, result: Result<T, impl Display>) -> Option<T> {
        result.map_err(|error| self.add(at, error)).ok()
    }

    /// Whether something inside `at` could not be read, so that its remains may mislead.
    pub fn is_incomplete(&self, at: &At) -> bool {
        self.dropped
            .iter()
            .any(|dropped| dropped.0.starts_with(&at.0))
    }

    pub fn is_empty(&self) -> bool {
        self.found.is_empty()
    }

    /// Paths in settings are relative to the configuration file.
    pub fn resolve(&self, path: &Path) -> PathBuf {
        self.file.parent().unwrap_or(Path::new("")).join(path)
    }

    pub fn read_table(&mut self, at: &At, path: &Path) -> Option<Arc<TableFile>> {
        if !self.is_from_fleet && !self.tables.contains_key(path) {
            let file = std::fs::metadata(self.resolve(path));
            if file.is_ok_and(|file| file.len() > MAX_TABLE_BYTES as u64) {
                self.inputs.push(Input::new(&self.resolve(path)));
                return self.ok(
                    at,
                    Err(format!(
                        "{} is over the limit of {} MiB",
                        path.display(),
                        MAX_TABLE_BYTES >> 20
                    )),
                );
            }
            let content = self.read(at, path)?;
            self.tables
                .insert(path.to_owned(), Arc::new(TableFile::new(&content)));
        }
        self.ok(
            at,
            self.tables.get(path).cloned().ok_or("the table is missing"),
        )
    }

    /// A lookup table that has been read.
    pub fn table(&self, path: &Path) -> Option<&TableFile> {
        self.tables.get(path).map(|file| &**file)
    }

    /// Reads a file that a setting names.
    pub fn read(&mut self, at: &At, path: &Path) -> Option<Vec<u8>> {
        let path = self.resolve(path);
        self.inputs.push(Input::new(&path));
        let content = std::fs::read(&path)
            .map_err(|error| format!("cannot read {}: {error}", path.display()));
        self.ok(at, content)
    }
}

impl Display for ConfigErrors {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let file = self.file.display();
        let lines: Vec<_> = self
            .found
            .iter()
            .map(|(line, message)| format!("{file}:{line}: {message}"))
            .collect();
        out.write_str(&lines.join("\n"))
    }
}

impl std::error::Error for ConfigErrors {}
