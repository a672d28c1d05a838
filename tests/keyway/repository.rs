//! Files that must stay true to the program.

use std::{fs, path::PathBuf};

use crate::support::{binary, root, succeed};

pub fn files(folder: PathBuf, extension: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let found = entries.flat_map(|path| {
        if path.is_dir() {
            files(path, extension)
        } else {
            vec![path]
        }
    });
    found
        .filter(|path| path.extension().is_some_and(|own| own == extension))
        .collect()
}

/// With `UPDATE=1`, writes the file instead.
pub fn assert_current(path: &str, expected: &str) {
    if std::env::var_os("UPDATE").is_some() {
        fs::write(root().join(path), expected).unwrap();
    }
    assert!(
        fs::read_to_string(root().join(path)).unwrap() == expected,
        "{path} is out of date: run UPDATE=1 cargo test is_the_programs"
    );
}

#[test]
fn each_committed_api_document_is_the_programs() {
    for (path, version) in [
        ("openapi/openapi.json", "3.1"),
        ("openapi/openapi-3.0.json", "3.0"),
    ] {
        let document = succeed(binary().args(["openapi", "--spec", version]));
        assert!(
            !document.contains("oneOf") && !document.contains("\"null\""),
            "generated clients stumble over unions"
        );
        assert_current(path, &document);
    }
}
