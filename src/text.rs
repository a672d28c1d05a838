//! Turns the bytes of a file or body into UTF-8 text, or says what they are instead.

pub fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes)
}

/// The wide encoding that `bytes` start like, with or without a byte-order mark.
pub fn wide_encoding(bytes: &[u8]) -> Option<&'static str> {
    match bytes {
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => Some("UTF-32"),
        [0xff, 0xfe, ..]
        | [0xfe, 0xff, ..]
        | [1..=255, 0, 1..=255, 0, ..]
        | [0, 1..=255, 0, 1..=255, ..] => Some("UTF-16"),
        _ => None,
    }
}

/// The text without its byte-order mark. The error completes "the file ..." or "the body ...".
pub fn utf8(bytes: &[u8]) -> Result<&str, String> {
    if let Some(encoding) = wide_encoding(bytes) {
        return Err(format!("is {encoding}; it must be UTF-8"));
    }
    let bytes = without_bom(bytes);
    std::str::from_utf8(bytes).map_err(|error| {
        let at = error.valid_up_to();
        let line = 1 + memchr::memchr_iter(b'\n', &bytes[..at]).count();
        format!("is not UTF-8 at byte {at}, on line {line} (Latin-1 or Windows-1252, perhaps); it must be UTF-8")
    })
}

/// The lines that hold more than white space, without their line ends. CR ends lines only in text without LF.
pub fn lines(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut start = 0;
    let line_end = if bytes.contains(&b'\n') { b'\n' } else { b'\r' };
    let ends = memchr::memchr_iter(line_end, bytes).chain([bytes.len()]);
    let lines = ends.map(move |end| &bytes[std::mem::replace(&mut start, end + 1)..end]);
    lines
        .map(|line| line.strip_suffix(b"\r").unwrap_or(line))
        .filter(|line| !line.trim_ascii().is_empty())
}

/// Standard base64, with or without padding.
pub fn base64(text: &[u8]) -> Option<Vec<u8>> {
    use base64::{Engine, engine::general_purpose::STANDARD_PAD_INDIFFERENT};
    STANDARD_PAD_INDIFFERENT.decode(text).ok()
}

pub fn rfc3339(text: &[u8]) -> Option<jiff::Timestamp> {
    std::str::from_utf8(text).ok()?.parse().ok()
}

/// `*` stands for any run of characters.
pub fn matches_pattern(pattern: &str, name: &str) -> bool {
    let Some((head, rest)) = pattern.split_once('*') else {
        return pattern == name;
    };
    let (middle, tail) = rest.rsplit_once('*').unwrap_or(("", rest));
    let Some(mut left) = name
        .strip_prefix(head)
        .and_then(|name| name.strip_suffix(tail))
    else {
        return false;
    };
    for part in middle.split('*') {
        match left.split_once(part) {
            Some((_, after)) => left = after,
            None => return false,
        }
    }
    true
}

/// Such as `1 key` and `2 keys`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Writes the characters that could steer a terminal as JSON and YAML escape them. Line feeds stay.
pub fn printable(text: &str) -> String {
    let mut shown = String::new();
    for character in text.chars() {
        let is_format = matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if is_format || (character.is_control() && character != '\n') {
            shown += &format!("\\u{:04x}", u32::from(character));
        } else {
            shown.push(character);
        }
    }
    shown
}
