//! Which columns a header row names.

use super::{Column, cells::Cells};
use crate::model::quote;

const COUNT_WORDS: [&str; 9] = [
    "count", "count(*)", "cnt", "n", "events", "records", "messages", "requests", "total",
];

#[derive(Clone, Copy)]
pub struct Header {
    pub key: usize,
    /// `None` in a sample without counts.
    pub number: Option<usize>,
}

impl Header {
    /// Where one column is named, the other may be whichever is left.
    pub fn find(row: &Cells, column: Column) -> Option<Self> {
        let only_other = |known: usize| {
            let mut others = row.filled().filter(|&place| place != known);
            others.next().filter(|_| others.next().is_none())
        };
        let key = match column {
            Column::Partition => row.places_of("key").first().copied(),
            Column::Count => key_column(row),
        };
        // `partition_key` names the key.
        let number = number_columns(row, column)
            .into_iter()
            .find(|&place| Some(place) != key);
        let (key, number) = match (key, number, column) {
            (Some(key), None, Column::Partition) => (key, Some(only_other(key)?)),
            (Some(key), number, _) => (key, number),
            (None, number, _) => (only_other(number?)?, number),
        };
        Some(Self { key, number })
    }

    /// Says which reading was taken, if the row allows another.
    pub fn doubt(self, row: &Cells, column: Column) -> Option<String> {
        for (word, taken) in [("key", self.key), (column.name(), self.number?)] {
            let mut others = row.places_of(word).into_iter();
            if let Some(other) =
                others.find(|&place| place != self.key && Some(place) != self.number)
            {
                let [taken, other] = [taken, other].map(|place| quote(row.get(place)));
                return Some(format!(
                    "both {taken} and {other} could be the {word}; remove or rename {other} to read {taken}"
                ));
            }
        }
        None
    }
}

fn number_columns(row: &Cells, column: Column) -> Vec<usize> {
    let mut places = match column {
        Column::Partition => return row.places_of("partition"),
        Column::Count => Vec::from_iter(COUNT_WORDS.iter().flat_map(|word| row.places_of(word))),
    };
    places.retain(|&place| !has_digit(row.get(place)));
    places
}

/// A name such as `key`, `order_id` or `Customer ID`. A digit makes it a key, as in `key-1`.
pub fn is_key_heading(cell: &str) -> bool {
    let last_word = cell.rsplit([' ', '_']).next().unwrap_or_default();
    let is_camel_case = cell.ends_with("Id") || cell.ends_with("Key");
    let names_key = is_camel_case
        || ["key", "keys", "id"]
            .iter()
            .any(|word| last_word.eq_ignore_ascii_case(word));
    // A pivot table heads its counts `Count of id`.
    names_key && !has_digit(cell) && !cell.to_lowercase().contains("count of ")
}

pub fn has_digit(text: &str) -> bool {
    text.contains(|character: char| character.is_ascii_digit())
}

fn key_column(row: &Cells) -> Option<usize> {
    let headings = Vec::from_iter(row.filled().filter(|&place| is_key_heading(row.get(place))));
    match headings[..] {
        [only] => Some(only),
        _ => headings
            .into_iter()
            .find(|&place| row.get(place).eq_ignore_ascii_case("key")),
    }
}
