//! Tables of keys, as people and spreadsheets save them: lookup tables, and the samples of `keyway plan`.
//!
//! Keys stay text, so `007` keeps its zeros. What could be read in two ways is an error or a doubt, and never a guess.

mod cells;
mod doubts;
mod header;
mod sample;
#[cfg(test)]
mod tests;

use std::borrow::Cow;

use xxhash_rust::xxh3::Xxh3;

pub use self::sample::read_sample;
use self::{cells::Cells, header::Header};
use crate::model::quote;

const SEPARATORS: [u8; 4] = *b"|\t;,";

/// What the numbers of a table are.
#[derive(Clone, Copy, PartialEq)]
pub enum Column {
    Partition,
    Count,
}

pub struct Row<'a> {
    pub line: u64,
    pub key: &'a str,
    pub number: u64,
}

/// Why a table that can be read may not mean what its author thinks. A file is refused for it, but a routing in force
/// has placed keys by that reading and must go on doing so.
pub type Doubt = Option<String>;

/// Why a separator does not fit, and how much had made sense until then.
struct Misfit {
    progress: usize,
    message: String,
}

/// `#12` is a likely key, so only `#` with a space after it comments out a whole row.
fn is_comment(key: &str) -> bool {
    key.starts_with("# ")
}

impl Column {
    pub fn name(self) -> &'static str {
        match self {
            Column::Partition => "partition",
            Column::Count => "count",
        }
    }

    fn parse(self, cell: &str) -> Option<u64> {
        // `1.000` is left alone: it is a thousand in much of the world, and one in the rest.
        let whole = [".0", ".00", ",0", ",00"]
            .iter()
            .find_map(|zeros| cell.strip_suffix(zeros))
            .unwrap_or(cell);
        match whole.parse() {
            Ok(number) => Some(number),
            Err(_) if self == Column::Count => without_thousands_separators(whole)?.parse().ok(),
            Err(_) => None,
        }
    }
}

fn without_thousands_separators(number: &str) -> Option<String> {
    let separator = number
        .chars()
        .find(|character| ",.' \u{a0}\u{202f}’_".contains(*character))?;
    let groups: Vec<_> = number.split(separator).collect();
    let is_grouped =
        (1..=3).contains(&groups[0].len()) && groups[1..].iter().all(|group| group.len() == 3);
    (is_grouped && (separator != '.' || groups.len() > 2)).then(|| groups.concat())
}

/// The file as text with LF line ends.
fn text_of(content: &[u8]) -> Result<Cow<'_, str>, String> {
    let text = crate::text::utf8(content).map_err(|why| format!("the file {why}"))?;
    Ok(if text.contains('\n') {
        text.into()
    } else {
        text.replace('\r', "\n").into()
    })
}

/// Gives each row of a lookup table to `visit`.
pub fn read_lookup(
    content: &[u8],
    visit: impl FnMut(Row) -> Result<(), String>,
) -> Result<Doubt, String> {
    let text = text_of(content)?;
    if text.trim().is_empty() {
        return Err("the file is empty, as after a failed export; a table without keys still has a `key,partition` header".into());
    }
    let separator = find_separator(&text, Column::Partition).map_err(|misfit| misfit.message)?;
    read_rows(&text, separator, Column::Partition, visit).map_err(|misfit| misfit.message)
}

/// The one separator by which the whole text is a table, or several if they give the same rows.
fn find_separator(text: &str, column: Column) -> Result<u8, Misfit> {
    let mut reading = None;
    let mut furthest = Misfit {
        progress: 0,
        message: String::new(),
    };
    for separator in SEPARATORS {
        let mut rows = Xxh3::new();
        let read = read_rows(text, separator, column, |row| {
            rows.update(row.key.as_bytes());
            rows.update(&row.number.to_le_bytes());
            Ok(())
        });
        match read {
            Ok(_) if reading.is_some_and(|(_, other)| other != rows.digest()) => {
                let message =
                    "the file reads as a table with two different separators; quote its keys"
                        .into();
                return Err(Misfit {
                    progress: usize::MAX,
                    message,
                });
            }
            Ok(_) => reading = Some((separator, rows.digest())),
            // The separator that gets furthest is the one that the file means.
            Err(misfit) if misfit.progress >= furthest.progress => furthest = misfit,
            Err(_) => {}
        }
    }
    reading.map(|(separator, _)| separator).ok_or(furthest)
}

fn read_rows(
    text: &str,
    separator: u8,
    column: Column,
    mut visit: impl FnMut(Row) -> Result<(), String>,
) -> Result<Doubt, Misfit> {
    let mut row = Cells::new(text, separator);
    let mut has_row = row.advance();
    let is_data = |row: &Cells| matches!(read_row(row, None, column), Ok(Some(_)));
    let mut title = None;
    while has_row && !is_data(&row) && (row.filled().count() == 1 || row.first().starts_with('#')) {
        title = title.or((!row.first().starts_with('#')).then(|| row.line()));
        has_row = row.advance();
    }
    let header = (has_row && !is_data(&row))
        .then(|| Header::find(&row, column))
        .flatten();
    let header = header.filter(|header| header.number.is_some());
    let at_line = |row: &Cells, cause: String| format!("line {}: {cause}", row.line());
    let mut doubt = header
        .and_then(|header| header.doubt(&row, column))
        .map(|cause| at_line(&row, cause));
    match (header, title) {
        (Some(_), _) => has_row = row.advance(),
        // Without a header below it, a lone cell could as well be a key whose number was forgotten.
        (None, Some(line)) => {
            let name = column.name();
            return Err(Misfit {
                progress: 2 * usize::from(has_row && is_data(&row)),
                message: format!(
                    "line {line}: expected a key and its {name}; a title needs a `key,{name}` header below it"
                ),
            });
        }
        (None, None) => {}
    }

    let mut rows = 0;
    let mut sum: u64 = 0;
    let mut total = None;
    while has_row {
        let misfit = |cause| Misfit {
            progress: rows
                + 2 * usize::from(header.is_some())
                + usize::from(row.filled().count() > 1),
            message: at_line(&row, cause),
        };
        if let Some((place, number)) = read_row(&row, header, column).map_err(misfit)? {
            let key = row.get(place);
            doubt = doubt.or_else(|| {
                doubts::about_key(row.untrimmed(place)).map(|cause| at_line(&row, cause))
            });
            // A count says by itself whether it is the sum. A row of partitions may have their count or anything else.
            let is_total = rows > 0
                && doubts::is_called_total(key)
                && (column == Column::Partition || number == sum);
            total = is_total.then(|| at_line(&row, format!("{} looks like a total, not a key; remove the row, or move it up if it is one", quote(key))));
            visit(Row {
                line: row.line(),
                key,
                number,
            })
            .map_err(misfit)?;
            rows += 1;
            sum = sum.saturating_add(number);
        }
        has_row = row.advance();
    }
    Ok(doubt.or(total))
}

/// The place of the row's key, and its number. `None` for a comment.
fn read_row(
    row: &Cells,
    header: Option<Header>,
    column: Column,
) -> Result<Option<(usize, u64)>, String> {
    let name = column.name();
    let is_remark = row.first().starts_with('#');
    let mut filled = row.filled();
    let (place, number) = match (header, [filled.next(), filled.next(), filled.next()]) {
        (
            Some(Header {
                key,
                number: Some(number),
            }),
            _,
        )
        | (None, [Some(key), Some(number), None]) => (key, row.get(number)),
        _ if is_remark => return Ok(None),
        _ => {
            let count = row.filled().count();
            return Err(format!(
                "expected two cells, a key and its {name}, but found {count}; with more, add a header"
            ));
        }
    };
    let key = row.get(place);
    doubts::check_not_rounded(key)?;
    match column.parse(number) {
        Some(_) if key.is_empty() => Err("the key is empty".into()),
        Some(_) if is_comment(key) => Ok(None),
        Some(number) => Ok(Some((place, number))),
        None if is_remark => Ok(None),
        None => Err(format!(
            "the {name} {} is not a whole number",
            quote(number)
        )),
    }
}
