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

impl Row {
    /// `#12` is a likely key, so only `#` with a space after it comments out a whole row.
    pub fn is_commented_out(&self) -> bool {
        self.key.starts_with("# ")
    }
}

impl Cells {
    pub fn filled(&self) -> Vec<&str> {
        self.cells
            .iter()
            .map(String::as_str)
            .filter(|cell| !cell.is_empty())
            .collect()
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
    let name = column.name();
    let mut table = Table::default();
    let mut header: Option<Header> = None;
    let mut first_title = None;
    for row in rows {
        let line = row.line;
        let filled = row.filled();
        let progress =
            table.rows.len() + usize::from(header.is_some()) + usize::from(filled.len() > 1);
        let misfit = |message: String| {
            Err(Misfit {
                progress,
                message: format!("line {line}: {message}"),
            })
        };
        let pair = match (header, &filled[..]) {
            (Some(header), _) => Some((row.get(header.key), row.get(header.number))),
            (None, &[key, number]) => Some((key, number)),
            (None, _) => None,
        };
        if let Some((key, number)) = pair {
            if let Err(cause) = check_key(key) {
                return misfit(cause);
            }
            if let Some(number) = column.parse(number) {
                if key.is_empty() {
                    return misfit("the key is empty".into());
                }
                table.rows.push(Row {
                    line,
                    key: key.to_owned(),
                    number,
                });
                continue;
            }
        }
        if filled.first().is_none_or(|first| first.starts_with('#')) {
            continue;
        }
        if table.rows.is_empty() && header.is_none() {
            if filled.len() == 1 {
                first_title.get_or_insert(line);
                continue;
            }
            header = find_header(row, column);
            if let Some(header) = header {
                table.ambiguity = ambiguity(row, header, column);
                continue;
            }
        }
        return match pair {
            Some((_, number)) => misfit(format!(
                "the {name} {} is not a whole number",
                quote(number)
            )),
            None => misfit(format!(
                "expected two cells, a key and its {name}, but found {}; with more, add a header",
                filled.len()
            )),
        };
    }
    // Without a header below it, a lone cell could as well be a key whose number was forgotten.
    if let (Some(line), None) = (first_title, header) {
        let message = format!(
            "line {line}: expected a key and its {name}; a title needs a `key,{name}` header below it"
        );
        return Err(Misfit {
            progress: table.rows.len(),
            message,
        });
    }
    Ok(table)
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
                "line {}: both {taken} and {other} could be the {word}; {taken} is read, so remove or rename one",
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
