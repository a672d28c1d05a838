//! Two-column CSV files of a key and a number, as people and spreadsheets save them.

use crate::refusal::quote;

#[derive(Debug, PartialEq)]
pub struct Row {
    pub line: u64,
    pub key: String,
    pub number: u64,
}

/// Reads a table whose second column is called `column`. Keys stay text, so `007` keeps its zeros.
pub fn read(content: &[u8], column: &str) -> Result<Vec<Row>, String> {
    let text = crate::text::utf8(content).map_err(|why| format!("the file {why}"))?;
    let text = if text.contains('\n') { text.to_owned() } else { text.replace('\r', "\n") };
    let attempts = b",;\t|".map(|separator| read_with(&text, separator, column));
    let (mut good, bad): (Vec<_>, Vec<_>) = attempts.into_iter().partition(Result::is_ok);
    good.retain(|rows| rows.as_ref().is_ok_and(|rows| !rows.is_empty()));
    // The separator that gets furthest is the one that the file means.
    let furthest = bad.into_iter().filter_map(Result::err).max_by_key(|(rows, _)| *rows);
    match (good.pop(), furthest) {
        (Some(_), _) if !good.is_empty() => {
            Err("the file reads as a table with two different separators; quote its keys".into())
        }
        (Some(Ok(rows)), _) => Ok(rows),
        (_, Some((_, message))) => Err(message),
        _ => Ok(Vec::new()),
    }
}

/// On failure, also says how many rows were read.
fn read_with(text: &str, separator: u8, column: &str) -> Result<Vec<Row>, (usize, String)> {
    let mut reader = csv::ReaderBuilder::new();
    let reader = reader.has_headers(false).flexible(true).delimiter(separator).from_reader(text.as_bytes());
    let (mut rows, mut swapped, mut has_header, mut first_title) = (Vec::new(), false, false, None);
    for record in reader.into_records() {
        let record = record.map_err(|error| (rows.len(), error.to_string()))?;
        let line = record.position().map_or(0, |position| {
            let skipped = text.as_bytes()[position.byte() as usize..].iter().take_while(|byte| b"\r\n".contains(byte));
            position.line() + skipped.filter(|&&byte| byte == b'\n').count() as u64
        });
        let fail = |message: String| Err((rows.len() + 1, format!("line {line}: {message}")));
        let mut cells: Vec<_> = record.iter().map(str::trim).skip_while(|cell| cell.is_empty()).collect();
        cells.truncate(cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1));
        if swapped {
            cells.reverse();
        }
        let before_data = rows.is_empty() && !has_header;
        match cells[..] {
            [] => {}
            [key, number] if whole_number(number).is_some() => {
                if is_mangled_number(key) {
                    return fail(format!(
                        "the key {} looks rounded by a spreadsheet; save that column as text",
                        quote(key)
                    ));
                }
                rows.extend(whole_number(number).map(|number| Row { line, key: key.to_owned(), number }));
            }
            [first, ..] if first.starts_with('#') => {}
            [first, second] if before_data && [first, second].iter().any(|cell| is_heading(cell, column)) => {
                swapped = first.to_lowercase().contains(column);
                has_header = true;
            }
            [_] if before_data => first_title = first_title.or(Some(line)),
            [_, number] => return fail(format!("the {column} {} is not a whole number", quote(number))),
            _ if rows.is_empty() && cells.len() == 1 => {
                return Err((0, format!("line {line}: expected a key and its {column}")));
            }
            _ => return fail(format!("expected two cells, a key and its {column}, but found {}", cells.len())),
        }
    }
    match first_title {
        // Without a header below it, a lone cell could as well be a key whose number was forgotten.
        Some(line) if !has_header => Err((
            rows.len(),
            format!("line {line}: expected a key and its {column}; a title needs a `key,{column}` header below it"),
        )),
        _ => Ok(rows),
    }
}

fn is_heading(cell: &str, column: &str) -> bool {
    cell.eq_ignore_ascii_case("key") || cell.to_lowercase().contains(column)
}

fn whole_number(cell: &str) -> Option<u64> {
    // `1.000` is left alone: it is a thousand in much of the world.
    [".0", ".00", ",0", ",00"].iter().find_map(|zeros| cell.strip_suffix(zeros)).unwrap_or(cell).parse().ok()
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
        ] {
            let rows = read(form.as_bytes(), "partition").unwrap();
            let pairs: Vec<_> = rows.iter().map(|row| (row.key.as_str(), row.number)).collect();
            assert_eq!(pairs, [("007", 1), ("m-2", 3)], "{form}");
        }
    }

    #[test]
    fn doubtful_files_name_the_line() {
        for (form, message) in [
            ("a,1\r\n\r\nb,x\r\n", "line 3: the partition \"x\""),
            ("a,one\nb,2\n", "line 1: the partition \"one\""),
            ("a\nb,2\n", "line 1: expected a key"),
            ("a;1\nb;2;3\n", "line 2: expected two cells"),
            ("9.0072E+15,1\n", "line 1: the key \"9.0072E+15\" looks rounded"),
        ] {
            let error = read(form.as_bytes(), "partition").unwrap_err();
            assert!(error.contains(message), "{form}: {error}");
        }
    }
}
