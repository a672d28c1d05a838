//! Two-column CSV files of a key and a number, as people and spreadsheets save them.

use crate::model::quote;

#[derive(Debug, PartialEq)]
pub struct Row {
    pub line: u64,
    pub key: String,
    pub number: u64,
}

/// Reads a table whose numbers are called `column`. Keys stay text, so `007` keeps its zeros.
pub fn read(content: &[u8], column: &str) -> Result<Vec<Row>, String> {
    let text = crate::text::utf8(content).map_err(|why| format!("the file {why}"))?;
    if text.trim().is_empty() {
        return Err(format!(
            "the file is empty, as after a failed export; a table without keys still has a `key,{column}` header"
        ));
    }
    let text = if text.contains('\n') {
        text.to_owned()
    } else {
        text.replace('\r', "\n")
    };
    let attempts = b"|\t;,".map(|separator| read_with(&text, separator, column));
    let (mut good, bad): (Vec<_>, Vec<_>) = attempts.into_iter().partition(Result::is_ok);
    good.dedup();
    // The separator that gets furthest is the one that the file means.
    let furthest = bad
        .into_iter()
        .filter_map(Result::err)
        .max_by_key(|(progress, _)| *progress);
    match (good.pop(), good.is_empty()) {
        (Some(Ok(rows)), true) => refuse_total(rows),
        (Some(_), _) => {
            Err("the file reads as a table with two different separators; quote its keys".into())
        }
        _ => Err(furthest.map(|(_, message)| message).unwrap_or_default()),
    }
}

/// On failure, also says how much had made sense.
fn read_with(text: &str, separator: u8, column: &str) -> Result<Vec<Row>, (usize, String)> {
    let mut reader = csv::ReaderBuilder::new();
    let reader = reader
        .has_headers(false)
        .flexible(true)
        .delimiter(separator)
        .from_reader(text.as_bytes());
    let (mut rows, mut header, mut first_title) = (Vec::new(), None, None);
    for record in reader.into_records() {
        let record = record.map_err(|error| (rows.len(), error.to_string()))?;
        let line = record.position().map_or(0, |position| {
            let skipped = text.as_bytes()[position.byte() as usize..]
                .iter()
                .take_while(|byte| b"\r\n".contains(byte));
            position.line() + skipped.filter(|&&byte| byte == b'\n').count() as u64
        });
        let cells: Vec<_> = record.iter().map(str::trim).collect();
        let filled: Vec<_> = cells
            .iter()
            .copied()
            .filter(|cell| !cell.is_empty())
            .collect();
        let progress = rows.len() + usize::from(header.is_some()) + usize::from(filled.len() > 1);
        let fail = |message: String| Err((progress, format!("line {line}: {message}")));
        let picked = header.map(|places: [usize; 2]| {
            places.map(|place| cells.get(place).copied().unwrap_or_default())
        });
        let pair = picked.or(filled.as_slice().try_into().ok());
        let is_preamble = rows.is_empty() && header.is_none();
        match pair.map(|[key, number]| (key, number, whole_number(number))) {
            Some((key, ..)) if is_mangled_number(key) => {
                return fail(format!(
                    "the key {} looks rounded by a spreadsheet; save that column as text",
                    quote(key)
                ));
            }
            Some(("", _, Some(_))) => return fail("the key is empty".into()),
            Some((key, _, Some(number))) => rows.push(Row {
                line,
                key: key.to_owned(),
                number,
            }),
            _ if filled.first().is_none_or(|first| first.starts_with('#')) => {}
            _ if is_preamble && filled.len() == 1 => first_title = first_title.or(Some(line)),
            _ if is_preamble && let Some(places) = heading(&cells, column) => header = Some(places),
            Some((_, number, None)) => {
                return fail(format!(
                    "the {column} {} is not a whole number",
                    quote(number)
                ));
            }
            None => {
                return fail(format!(
                    "expected two cells, a key and its {column}, but found {}; with more, add a header",
                    filled.len()
                ));
            }
        }
    }
    match first_title.filter(|_| header.is_none()) {
        // Without a header below it, a lone cell could as well be a key whose number was forgotten.
        Some(line) => Err((
            rows.len(),
            format!(
                "line {line}: expected a key and its {column}; a title needs a `key,{column}` header below it"
            ),
        )),
        None => Ok(rows),
    }
}

/// Where a header row has the key and the number. One of the two may be whichever column is left.
fn heading(cells: &[&str], column: &str) -> Option<[usize; 2]> {
    let find = |name: &str| {
        cells.iter().position(|cell| {
            cell.to_lowercase()
                .split([' ', '_'])
                .any(|word| word == name)
        })
    };
    let other = |known: usize| {
        let mut others =
            (0..cells.len()).filter(|&place| place != known && !cells[place].is_empty());
        others.next().filter(|_| others.next().is_none())
    };
    match (find("key"), find(column)) {
        (Some(key), Some(number)) if key != number => Some([key, number]),
        (Some(key), _) => Some([key, other(key)?]),
        (None, number) => Some([other(number?)?, number?]),
    }
}

fn refuse_total(rows: Vec<Row>) -> Result<Vec<Row>, String> {
    let is_total = |(last, others): &(&Row, &[Row])| {
        let sum = others
            .iter()
            .fold(0u64, |sum, row| sum.saturating_add(row.number));
        ["total", "sum"]
            .iter()
            .any(|word| last.key.to_lowercase().contains(word))
            && last.number == sum
    };
    match rows.split_last().filter(is_total) {
        Some((last, _)) => Err(format!(
            "line {}: {} looks like a total, not a key; remove the row",
            last.line,
            quote(&last.key)
        )),
        None => Ok(rows),
    }
}

fn whole_number(cell: &str) -> Option<u64> {
    // `1.000` is left alone: it is a thousand in much of the world.
    [".0", ".00", ",0", ",00"]
        .iter()
        .find_map(|zeros| cell.strip_suffix(zeros))
        .unwrap_or(cell)
        .parse()
        .ok()
}

/// Spreadsheets turn a long id into the likes of `9.0072E+15`.
fn is_mangled_number(key: &str) -> bool {
    key.contains("E+") && key.replace(',', ".").parse::<f64>().is_ok()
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
        ] {
            let rows = read(form.as_bytes(), "partition").unwrap();
            let pairs: Vec<_> = rows
                .iter()
                .map(|row| (row.key.as_str(), row.number))
                .collect();
            assert_eq!(pairs, [("007", 1), ("m-2", 3)], "{form}");
        }
    }

    #[test]
    fn doubtful_files_name_the_line() {
        for (form, message) in [
            ("a,1\r\n\r\nb,x\r\n", "line 3: the partition \"x\""),
            ("a,one\nb,2\n", "line 1: the partition \"one\""),
            ("a\nb,2\n", "line 1: expected a key"),
            (
                "a,1\nb,2\nTotal,3\n",
                "line 3: \"Total\" looks like a total",
            ),
            ("\n", "the file is empty"),
            ("a;1\nb;2;3\n", "line 2: expected two cells"),
            (
                "9.0072E+15,1\n",
                "line 1: the key \"9.0072E+15\" looks rounded",
            ),
        ] {
            let error = read(form.as_bytes(), "partition").unwrap_err();
            assert!(error.contains(message), "{form}: {error}");
        }
    }
}
