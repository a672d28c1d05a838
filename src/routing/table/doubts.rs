//! What in a cell suggests that a spreadsheet, an editor or a report has changed the key.

use crate::model::quote;

const TOTALS: [&str; 10] = [
    "total",
    "totals",
    "grand total",
    "total result",
    "sum",
    "summe",
    "gesamt",
    "gesamtergebnis",
    "total général",
    "合计",
];

/// `cell` is not trimmed.
pub fn about_key(cell: &str) -> Option<String> {
    let key = cell.trim();
    let cause = if cell.starts_with(char::is_whitespace) && key.starts_with('"') {
        "has a space before its opening quote, which makes the quotes a part of it; remove the space"
    } else if key.starts_with("=\"") {
        "is a spreadsheet's formula for text; save the value alone"
    } else if key
        .strip_prefix('\'')
        .is_some_and(|rest| rest.ends_with('\'') || rest.parse::<u128>().is_ok())
    {
        "begins with an apostrophe, which CSV does not take for a quote; remove it"
    } else if key.starts_with(['“', '„', '‘', '«']) && key.ends_with(['”', '“', '’', '»'])
    {
        "stands in curly quotes; remove them, or use straight ones"
    } else if key.contains(['\n', '\r']) {
        "runs over several lines, as after a quote that is not closed"
    } else if key.contains(['\u{a0}', '\u{202f}']) {
        "has a no-break space, as pasted text often does; replace it with a space, or place that key with a `when` rule"
    } else if has_stray_invisible(key) {
        "has an invisible character, as pasted text often does; type it again"
    } else if key.contains('\u{fffd}') {
        "has a character that was lost in a change of encoding; export the table again as UTF-8"
    } else {
        return None;
    };
    Some(format!("the key {} {cause}", quote(key)))
}

/// Persian, Indic scripts and emoji are spelt with joiners, so one between such characters is meant.
fn has_stray_invisible(key: &str) -> bool {
    let is_letter =
        |neighbour: Option<char>| neighbour.is_some_and(|character| !character.is_ascii());
    key.char_indices().any(|(at, character)| match character {
        '\u{200c}' | '\u{200d}' => {
            !is_letter(key[..at].chars().next_back()) || !is_letter(key[at..].chars().nth(1))
        }
        _ => matches!(
            character,
            '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{2060}' | '\u{feff}' | '\u{ad}'
        ),
    })
}

pub fn is_called_total(key: &str) -> bool {
    key.len() < 20 && TOTALS.contains(&key.to_lowercase().trim_end_matches(':'))
}

/// Spreadsheets turn a long id into the likes of `9.0072E+15`.
pub fn check_not_rounded(key: &str) -> Result<(), String> {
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
    #[test]
    fn a_joiner_is_doubted_only_where_no_script_needs_it() {
        assert_eq!(super::about_key("👨\u{200d}🎨"), None);
        assert!(
            super::about_key("shop\u{200d}")
                .unwrap()
                .contains("invisible")
        );
    }
}
