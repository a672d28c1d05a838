//! A file of keys to plan with: one key a line, or a CSV export with or without counts.

use crate::{
    model::quote,
    routing::table::{self, Cells, Column, Row},
};

/// Words by which a header names a column of counts.
const COUNT_WORDS: [&str; 9] = [
    "count", "count(*)", "cnt", "n", "events", "records", "messages", "requests", "total",
];

/// Each key with its events. In a file without counts, every line is one event.
pub fn read(content: &[u8], is_csv: bool) -> Result<Vec<Row>, String> {
    let text = table::text_of(content)?;
    let mut rows = if is_csv {
        read_csv(content, &text)?
    } else {
        read_lines(&text)
    };
    rows.retain(|row| !table::is_comment(&row.key));
    if rows.is_empty() {
        return Err("the file has no keys".into());
    }
    Ok(rows)
}

fn read_lines(text: &str) -> Vec<Row> {
    let mut rows = Vec::new();
    for (line, key) in (1..).zip(text.lines().map(str::trim)) {
        if !key.is_empty() {
            rows.push(Row {
                line,
                key: key.to_owned(),
                number: 1,
            });
        }
    }
    if rows
        .first()
        .is_some_and(|first| is_key_heading(first.key.trim_matches('"')))
    {
        rows.remove(0);
    }
    rows
}

fn read_csv(content: &[u8], text: &str) -> Result<Vec<Row>, String> {
    let cell_count = |rows: &Vec<Cells>| rows.iter().map(|row| row.cells.len()).sum::<usize>();
    let mut rows = table::split_every_way(text)
        .into_iter()
        .max_by_key(cell_count)
        .unwrap_or_default();
    rows.retain(|row| {
        row.filled()
            .first()
            .is_some_and(|first| !first.starts_with("# ") && !first.starts_with("sep="))
    });
    // Titles may stand above the header.
    let titles = rows
        .iter()
        .take_while(|row| row.filled().len() == 1 && key_column(row).is_none())
        .count();
    let header = rows
        .get(titles)
        .and_then(|row| Some((row, key_column(row)?)));
    let count_column = header.and_then(|(header, key)| {
        COUNT_WORDS
            .iter()
            .flat_map(|word| header.places_of(word))
            .find(|&place| place != key)
    });
    match (header, count_column) {
        (Some((header, key)), None) => {
            refuse_unnamed_numbers(header, key, &rows[titles + 1..])?;
            one_column(&rows[titles + 1..], |row| row.get(key))
        }
        (None, _) if titles == rows.len() => {
            refuse_unknown_heading(&rows)?;
            one_column(&rows, |row| row.filled()[0])
        }
        (Some((header, key)), Some(count))
            if header.places_of("key").is_empty() || header.places_of("count").is_empty() =>
        {
            counted(&renamed(key, count, &rows[titles + 1..]))
        }
        _ => counted(content),
    }
}

/// A name such as `key`, `order_id` or `Customer ID`. A digit makes it a key, as in `key-1`.
fn is_key_heading(cell: &str) -> bool {
    let last_word = cell.rsplit([' ', '_']).next().unwrap_or_default();
    let is_camel_case = cell.ends_with("Id") || cell.ends_with("Key");
    let names_key = is_camel_case
        || ["key", "keys", "id"]
            .iter()
            .any(|word| last_word.eq_ignore_ascii_case(word));
    names_key && !has_digit(cell)
}

fn has_digit(text: &str) -> bool {
    text.contains(|character: char| character.is_ascii_digit())
}

fn key_column(row: &Cells) -> Option<usize> {
    let headings: Vec<_> = (0..row.cells.len())
        .filter(|&place| is_key_heading(row.get(place)))
        .collect();
    match headings[..] {
        [only] => Some(only),
        _ => headings
            .into_iter()
            .find(|&place| row.get(place).eq_ignore_ascii_case("key")),
    }
}

fn one_column<'a>(
    rows: &'a [Cells],
    key_of: impl Fn(&'a Cells) -> &'a str,
) -> Result<Vec<Row>, String> {
    let mut keys = Vec::new();
    for row in rows {
        let key = key_of(row);
        table::check_key(key).map_err(|cause| format!("line {}: {cause}", row.line))?;
        if key.is_empty() {
            return Err(format!("line {}: the key is empty", row.line));
        }
        keys.push(Row {
            line: row.line,
            key: key.to_owned(),
            number: 1,
        });
    }
    Ok(keys)
}

/// Numbers beside the keys may be their counts, or anything else.
fn refuse_unnamed_numbers(header: &Cells, key: usize, rows: &[Cells]) -> Result<(), String> {
    for place in (0..header.cells.len()).filter(|&place| place != key) {
        if !rows.is_empty() && rows.iter().all(|row| row.get(place).parse::<u64>().is_ok()) {
            let name = quote(header.get(place));
            return Err(format!(
                "line {}: the column {name} holds numbers; call it `count` if it counts events, or remove it",
                header.line
            ));
        }
    }
    Ok(())
}

fn refuse_unknown_heading(rows: &[Cells]) -> Result<(), String> {
    let is_numbered = |row: &Cells| has_digit(row.filled()[0]);
    match rows {
        [first, others @ ..]
            if others.len() > 1 && !is_numbered(first) && others.iter().all(is_numbered) =>
        {
            Err(format!(
                "line {}: {} could be a header or a key; make the first line `key`",
                first.line,
                quote(first.filled()[0])
            ))
        }
        _ => Ok(()),
    }
}

/// The two columns under the header that a table has, with each row on its own line as before.
fn renamed(key: usize, count: usize, rows: &[Cells]) -> Vec<u8> {
    let mut text = String::from("key,count\n");
    let mut line = 2;
    for row in rows {
        text += &"\n".repeat(row.line.saturating_sub(line) as usize);
        let [key, count] = [key, count].map(|place| row.get(place).replace('"', "\"\""));
        text += &format!("\"{key}\",\"{count}\"\n");
        line = row.line + 1;
    }
    text.into_bytes()
}

fn counted(content: &[u8]) -> Result<Vec<Row>, String> {
    let table = table::read(content, Column::Count)?;
    if let Some(ambiguity) = table.ambiguity {
        return Err(ambiguity);
    }
    if let Some((last, others)) = table.rows.split_last() {
        let is_called_total = ["total", "totals", "grand total", "sum"]
            .contains(&last.key.to_lowercase().trim_end_matches(':'));
        if is_called_total
            && others
                .iter()
                .try_fold(0_u64, |sum, row| sum.checked_add(row.number))
                == Some(last.number)
        {
            return Err(format!(
                "line {}: {} looks like a total, not a key; remove the row",
                last.line,
                quote(&last.key)
            ));
        }
    }
    Ok(table.rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pairs(form: &str) -> Vec<(String, u64)> {
        let rows = read(form.as_bytes(), true).unwrap_or_else(|error| panic!("{form}: {error}"));
        rows.into_iter().map(|row| (row.key, row.number)).collect()
    }

    #[test]
    fn exports_of_one_column_give_their_keys() {
        for form in [
            "order-1\norder-2",
            "\"key\"\n\"order-1\"\n\"order-2\"\n",
            "order_id\r\norder-1\r\norder-2\r\n",
            "key,\norder-1,\norder-2,\n",
            "Orders of May\n\nnote;Order ID\nbig;order-1\n;order-2\n",
            "key\norder-1\n# order-9\norder-2\n",
        ] {
            assert_eq!(
                pairs(form),
                [("order-1".into(), 1), ("order-2".into(), 1)],
                "{form}"
            );
        }
        assert_eq!(pairs("key\n\"Doe, Jo\"\n"), [("Doe, Jo".into(), 1)]);
    }

    #[test]
    fn counts_are_read_with_their_thousands_separators() {
        for form in [
            "order-1,12500",
            "key,count\norder-1,\"12,500\"\n",
            "order_id;events;note\norder-1;12 500;big\n",
            "cnt\tkey\n12'500\torder-1",
        ] {
            assert_eq!(pairs(form), [("order-1".into(), 12_500)], "{form}");
        }
    }

    #[test]
    fn what_could_be_read_in_two_ways_is_refused() {
        for (form, message) in [
            (
                "key,count\norder-1,12.500\n",
                "line 2: the count \"12.500\"",
            ),
            (
                "key,amount\norder-1,7\n",
                "the column \"amount\" holds numbers",
            ),
            (
                "merchant\nm-1\nm-2\n",
                "line 1: \"merchant\" could be a header",
            ),
            (
                "key,old count,new count\na,1,2\n",
                "both \"old count\" and \"new count\"",
            ),
            (
                "a,1\nb,2\nTotal,3\n",
                "line 3: \"Total\" looks like a total",
            ),
            ("id,events\n\na,x\n", "line 3: the count \"x\""),
        ] {
            let error = read(form.as_bytes(), true).unwrap_err();
            assert!(error.contains(message), "{form}: {error}");
        }
    }
}
