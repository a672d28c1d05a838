//! A sample of keys, which may lack the counts, and may be one key a line instead of a table.

use super::{
    Column, Row, SEPARATORS,
    cells::Cells,
    doubts, find_separator,
    header::{Header, has_digit, is_key_heading},
    is_comment, read_rows, text_of,
};
use crate::model::quote;

/// How many rows show which separator a table without counts has.
const ROWS_TRIED: usize = 1000;

/// Gives each key with its events to `visit`. Without counts, every line is one event. Unless `is_table`, a comma is
/// a part of the key.
pub fn read_sample(
    content: &[u8],
    is_table: bool,
    mut visit: impl FnMut(Row) -> Result<(), String>,
) -> Result<(), String> {
    let text = text_of(content)?;
    let mut has_keys = false;
    let visit = |row: Row| {
        has_keys = true;
        visit(row)
    };
    // No key that people type has a tab in it.
    if is_table || text.lines().any(|line| line.trim().contains('\t')) {
        read_table(&text, visit)?;
    } else {
        read_lines(&text, visit)?;
    }
    if !has_keys {
        return Err("the file has no keys".into());
    }
    Ok(())
}

fn read_table(text: &str, visit: impl FnMut(Row) -> Result<(), String>) -> Result<(), String> {
    let misfit = match find_separator(text, Column::Count) {
        Ok(separator) => {
            let doubt = read_rows(text, separator, Column::Count, visit)
                .map_err(|misfit| misfit.message)?;
            return doubt.map_or(Ok(()), Err);
        }
        Err(misfit) => misfit,
    };
    let cell_count = |&separator: &u8| {
        let mut row = Cells::new(text, separator);
        (0..ROWS_TRIED)
            .map_while(|_| row.advance().then(|| row.width()))
            .sum::<usize>()
    };
    let separator = SEPARATORS
        .into_iter()
        .max_by_key(cell_count)
        .unwrap_or(b',');
    let is_remark = |row: &Cells| is_comment(row.first()) || row.first().starts_with("sep=");
    let mut row = Cells::new(text, separator);
    while row.advance() {
        match Header::find(&row, Column::Count) {
            _ if is_remark(&row) => {}
            Some(Header { key, number: None }) => return read_column(row, key, visit),
            // Titles may stand above the header.
            _ if row.filled().count() == 1 => {}
            _ => return Err(misfit.message),
        }
    }
    read_lone_cells(Cells::new(text, separator), visit)
}

fn visit_key(
    line: u64,
    cell: &str,
    visit: &mut impl FnMut(Row) -> Result<(), String>,
) -> Result<(), String> {
    let key = cell.trim();
    let visited = match doubts::about_key(cell) {
        _ if is_comment(key) => Ok(()),
        _ if key.is_empty() => Err("the key is empty".into()),
        Some(doubt) => Err(doubt),
        None => doubts::check_not_rounded(key).and_then(|()| {
            visit(Row {
                line,
                key,
                number: 1,
            })
        }),
    };
    visited.map_err(|cause| format!("line {line}: {cause}"))
}

/// `row` is at the header. Numbers beside the keys may be their counts, or anything else.
fn read_column(
    mut row: Cells,
    key: usize,
    mut visit: impl FnMut(Row) -> Result<(), String>,
) -> Result<(), String> {
    let header_line = row.line();
    let others = (0..row.width()).filter(|&place| place != key);
    let mut numeric = Vec::from_iter(others.map(|place| (place, quote(row.get(place)))));
    let mut has_rows = false;
    while row.advance() {
        if !is_comment(row.first()) {
            has_rows = true;
            numeric.retain(|(place, _)| Column::Count.parse(row.get(*place)).is_some());
            visit_key(row.line(), row.untrimmed(key), &mut visit)?;
        }
    }
    match numeric.first().filter(|_| has_rows) {
        Some((_, name)) => Err(format!(
            "line {header_line}: the column {name} holds numbers; call it `count` if it counts events, or remove it"
        )),
        None => Ok(()),
    }
}

fn read_lone_cells(
    mut row: Cells,
    mut visit: impl FnMut(Row) -> Result<(), String>,
) -> Result<(), String> {
    let mut heading = None;
    let mut rows = 0;
    while row.advance() {
        let key = row.first();
        if is_comment(key) || key.starts_with("sep=") {
            continue;
        }
        // One word above keys that all have digits is more likely their name.
        if !has_digit(key) {
            heading = (rows == 0).then(|| (row.line(), quote(key)));
        }
        rows += 1;
        visit_key(row.line(), key, &mut visit)?;
    }
    match heading.filter(|_| rows > 2) {
        Some((line, name)) => Err(format!(
            "line {line}: {name} could be a header or a key; make the first line `key`"
        )),
        None => Ok(()),
    }
}

fn read_lines(text: &str, mut visit: impl FnMut(Row) -> Result<(), String>) -> Result<(), String> {
    let numbered = (1..).zip(text.lines().map(str::trim));
    let mut lines = numbered
        .filter(|(_, key)| !key.is_empty() && !is_comment(key))
        .peekable();
    let is_lone_heading =
        |line: &str| is_key_heading(line.trim_matches('"')) && !line.contains([',', ';', '|']);
    let has_heading = lines.next_if(|(_, first)| is_lone_heading(first)).is_some();
    let may_have_count = |line: &str| {
        let mut ends = line.split([' ', ',', ';', '|']);
        let is_count = |cell: Option<&str>| {
            cell.is_some_and(|cell| cell.len() < line.len() && cell.parse::<u64>().is_ok())
        };
        is_count(ends.next()) || is_count(ends.next_back())
    };
    // The first line may be a header of two columns.
    let mut below_first = lines
        .clone()
        .skip(usize::from(lines.clone().nth(1).is_some()));
    if let Some(&(line, first)) = lines.peek()
        && !has_heading
        && below_first.all(|(_, line)| may_have_count(line))
    {
        return Err(format!(
            "line {line}: {} could be a key with its count; save such a table as `.csv` with `key,count` on top, or else make the first line `key`",
            quote(first)
        ));
    }
    lines.try_for_each(|(line, key)| visit_key(line, key, &mut visit))
}
