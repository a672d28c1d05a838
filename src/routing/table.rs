//! CSV files of keys, as people and spreadsheets save them. Keys stay text, so `007` keeps its zeros.

use crate::model::quote;

const SEPARATORS: [u8; 4] = *b"|\t;,";

/// What the numbers of a table are.
#[derive(Clone, Copy, PartialEq)]
pub enum Column {
    Partition,
    Count,
}

#[derive(Debug, PartialEq)]
pub struct Row {
    pub line: u64,
    pub key: String,
    pub number: u64,
}

#[derive(Debug, Default, PartialEq)]
pub struct Table {
    pub rows: Vec<Row>,
    /// Set where the header fits more than one reading. It says which one was taken.
    pub ambiguity: Option<String>,
}

/// One row of a file, with its cells trimmed.
pub struct Cells {
    pub line: u64,
    pub cells: Vec<String>,
}

/// Why a separator does not fit, and how much had made sense until then.
struct Misfit {
    progress: usize,
    message: String,
}

#[derive(Clone, Copy)]
struct Header {
    key: usize,
    number: usize,
}

/// `#12` is a likely key, so only `#` with a space after it comments out a whole row.
pub fn is_comment(key: &str) -> bool {
    key.starts_with("# ")
}

impl Cells {
    pub fn filled(&self) -> Vec<&str> {
        self.cells
            .iter()
            .map(String::as_str)
            .filter(|cell| !cell.is_empty())
            .collect()
    }

    fn begins_with_hash(&self) -> bool {
        self.filled()
            .first()
            .is_some_and(|first| first.starts_with('#'))
    }

    pub fn get(&self, place: usize) -> &str {
        self.cells.get(place).map_or("", String::as_str)
    }

    /// The places of the cells that have this word in them.
    pub fn places_of(&self, word: &str) -> Vec<usize> {
        let has_word = |place: &usize| {
            self.cells[*place]
                .to_lowercase()
                .split([' ', '_'])
                .any(|own| own == word)
        };
        (0..self.cells.len()).filter(has_word).collect()
    }
}

impl Column {
    fn name(self) -> &'static str {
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
pub fn text_of(content: &[u8]) -> Result<String, String> {
    let text = crate::text::utf8(content).map_err(|why| format!("the file {why}"))?;
    Ok(if text.contains('\n') {
        text.to_owned()
    } else {
        text.replace('\r', "\n")
    })
}

/// The rows by each separator that files use.
pub fn split_every_way(text: &str) -> [Vec<Cells>; 4] {
    SEPARATORS.map(|separator| split(text, separator))
}

fn split(text: &str, separator: u8) -> Vec<Cells> {
    let reader = csv::ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(separator)
        .from_reader(text.as_bytes());
    let mut rows = Vec::new();
    // Rows of any length from valid text give no errors.
    for record in reader.into_records().flatten() {
        // A record's position is where the blank lines before it begin.
        let line = record.position().map_or(0, |position| {
            let blank = text.as_bytes()[position.byte() as usize..]
                .iter()
                .take_while(|byte| b"\r\n".contains(byte));
            position.line() + blank.filter(|&&byte| byte == b'\n').count() as u64
        });
        rows.push(Cells {
            line,
            cells: record.iter().map(|cell| cell.trim().to_owned()).collect(),
        });
    }
    rows
}

/// Reads a table of keys, each with a number.
pub fn read(content: &[u8], column: Column) -> Result<Table, String> {
    let text = text_of(content)?;
    if text.trim().is_empty() {
        let name = column.name();
        return Err(format!(
            "the file is empty, as after a failed export; a table without keys still has a `key,{name}` header"
        ));
    }
    let mut reading: Option<Table> = None;
    let mut furthest = Misfit {
        progress: 0,
        message: String::new(),
    };
    for rows in split_every_way(&text) {
        match read_rows(&rows, column) {
            Ok(table)
                if reading
                    .as_ref()
                    .is_some_and(|other| other.rows != table.rows) =>
            {
                return Err(
                    "the file reads as a table with two different separators; quote its keys"
                        .into(),
                );
            }
            Ok(table) => reading = Some(table),
            // The separator that gets furthest is the one that the file means.
            Err(misfit) if misfit.progress >= furthest.progress => furthest = misfit,
            Err(_) => {}
        }
    }
    reading.ok_or(furthest.message)
}

fn read_rows(rows: &[Cells], column: Column) -> Result<Table, Misfit> {
    let rows: Vec<_> = rows.iter().filter(|row| !row.filled().is_empty()).collect();
    let (header, body) = read_head(&rows, column)?;
    let mut table = Table {
        rows: Vec::new(),
        ambiguity: header.and_then(|(row, header)| ambiguity(row, header, column)),
    };
    let header = header.map(|(_, header)| header);
    for row in body {
        match read_row(row, header, column) {
            Ok(read) => table.rows.extend(read),
            Err(cause) => {
                let has_two_cells = row.filled().len() > 1;
                return Err(Misfit {
                    progress: table.rows.len()
                        + usize::from(header.is_some())
                        + usize::from(has_two_cells),
                    message: format!("line {}: {cause}", row.line),
                });
            }
        }
    }
    Ok(table)
}

type Head<'a> = (Option<(&'a Cells, Header)>, &'a [&'a Cells]);

/// Skips titles and comments, and gives the header, if there is one, and the rows after it.
fn read_head<'a>(rows: &'a [&'a Cells], column: Column) -> Result<Head<'a>, Misfit> {
    let is_data = |row: &Cells| matches!(read_row(row, None, column), Ok(Some(_)));
    let is_skipped =
        |row: &Cells| !is_data(row) && (row.filled().len() == 1 || row.begins_with_hash());
    let (skipped, rest) = rows.split_at(rows.iter().take_while(|row| is_skipped(row)).count());
    if let Some((first, body)) = rest.split_first()
        && !is_data(first)
        && let Some(header) = find_header(first, column)
    {
        return Ok((Some((first, header)), body));
    }
    // Without a header below it, a lone cell could as well be a key whose number was forgotten.
    match skipped.iter().find(|row| !row.begins_with_hash()) {
        Some(title) => Err(Misfit {
            progress: rest.iter().take_while(|row| is_data(row)).count(),
            message: format!(
                "line {0}: expected a key and its {1}; a title needs a `key,{1}` header below it",
                title.line,
                column.name()
            ),
        }),
        None => Ok((None, rest)),
    }
}

/// `None` for a comment.
fn read_row(row: &Cells, header: Option<Header>, column: Column) -> Result<Option<Row>, String> {
    let name = column.name();
    let filled = row.filled();
    let (key, number) = match (header, &filled[..]) {
        (Some(header), _) => (row.get(header.key), row.get(header.number)),
        (None, &[key, number]) => (key, number),
        (None, _) if row.begins_with_hash() => return Ok(None),
        (None, _) => {
            return Err(format!(
                "expected two cells, a key and its {name}, but found {}; with more, add a header",
                filled.len()
            ));
        }
    };
    check_key(key)?;
    match column.parse(number) {
        Some(_) if key.is_empty() => Err("the key is empty".into()),
        Some(_) if is_comment(key) => Ok(None),
        Some(number) => Ok(Some(Row {
            line: row.line,
            key: key.to_owned(),
            number,
        })),
        None if row.begins_with_hash() => Ok(None),
        None => Err(format!(
            "the {name} {} is not a whole number",
            quote(number)
        )),
    }
}

/// Where a header row has the key and the number. One of the two may be whichever column is left.
fn find_header(row: &Cells, column: Column) -> Option<Header> {
    let only_other = |known: usize| {
        let mut others =
            (0..row.cells.len()).filter(|&place| place != known && !row.cells[place].is_empty());
        others.next().filter(|_| others.next().is_none())
    };
    let key = row.places_of("key").first().copied();
    // `partition_key` names the key.
    let number = row
        .places_of(column.name())
        .into_iter()
        .find(|&place| Some(place) != key);
    match (key, number) {
        (Some(key), Some(number)) => Some(Header { key, number }),
        (Some(key), None) => Some(Header {
            key,
            number: only_other(key)?,
        }),
        (None, Some(number)) => Some(Header {
            key: only_other(number)?,
            number,
        }),
        (None, None) => None,
    }
}

fn ambiguity(row: &Cells, header: Header, column: Column) -> Option<String> {
    for (word, taken) in [("key", header.key), (column.name(), header.number)] {
        if let Some(other) = row
            .places_of(word)
            .into_iter()
            .find(|&place| place != header.key && place != header.number)
        {
            let taken = quote(row.get(taken));
            let other = quote(row.get(other));
            return Some(format!(
                "line {}: both {taken} and {other} could be the {word}; remove or rename {other} to read {taken}",
                row.line
            ));
        }
    }
    None
}

/// Spreadsheets turn a long id into the likes of `9.0072E+15`.
pub fn check_key(key: &str) -> Result<(), String> {
    if key.contains("E+") && key.replace(',', ".").parse::<f64>().is_ok() {
        return Err(format!(
            "the key {} looks rounded by a spreadsheet; save that column as text",
            quote(key)
        ));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spreadsheet_forms_read_as_the_clean_one() {
        for form in [
            "007,1\nm-2,3",
            "# m-1,2\n007,1\n#gone\n# m-3,9\nm-2,3",
            "\u{feff}key;partition\r\n007;1\r\n;\r\nm-2;3\r\n",
            "Big merchants,,\n\nMerchant,Partition,\n\"007\", 1,\nm-2,3.0,\n",
            "partition\tkey\n1\t007\n3\tm-2\n",
            "sep=;\nkey;partition\n007;1\nm-2;3",
            "007,1\rm-2,3\r",
            "note,key,,partition\nbig,007,,1\n,m-2,,3\n",
            "partition_key,partition,note\n007,1,big\nm-2,3,\n",
        ] {
            let table = read(form.as_bytes(), Column::Partition).unwrap();
            let pairs: Vec<_> = table
                .rows
                .iter()
                .map(|row| (row.key.as_str(), row.number))
                .collect();
            assert_eq!(pairs, [("007", 1), ("m-2", 3)], "{form}");
            assert_eq!(table.ambiguity, None);
        }
    }

    #[test]
    fn a_key_that_looks_like_a_total_is_a_key() {
        assert_eq!(
            read(b"a,1\nb,2\nconsumer-7,3\n", Column::Partition)
                .unwrap()
                .rows
                .len(),
            3
        );
    }

    #[test]
    fn doubtful_files_name_the_line() {
        for (form, message) in [
            ("a,1\r\n\r\nb,x\r\n", "line 3: the partition \"x\""),
            ("a,one\nb,2\n", "line 1: the partition \"one\""),
            ("a\nb,2\n", "line 1: expected a key"),
            ("\n", "the file is empty"),
            ("a;1\nb;2;3\n", "line 2: expected two cells"),
            (
                "9.0072E+15,1\n",
                "line 1: the key \"9.0072E+15\" looks rounded",
            ),
        ] {
            let error = read(form.as_bytes(), Column::Partition).unwrap_err();
            assert!(error.contains(message), "{form}: {error}");
        }
    }
}
