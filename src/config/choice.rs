//! Settings that are one of a few words.

use serde::Serialize;

/// The first word is the default.
macro_rules! choice {
    ($name:ident: $default:ident $(, $other:ident)*) => {
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize, serde::Serialize, schemars::JsonSchema)]
        #[serde(rename_all = "snake_case")]
        #[allow(clippy::enum_variant_names, reason = "the words are those of the file")]
        pub enum $name {
            #[default]
            $default,
            $($other,)*
        }
    };
}
pub(super) use choice;

/// A choice as the file spells it.
pub fn word(choice: impl Serialize) -> String {
    serde_json::to_value(choice)
        .ok()
        .and_then(|word| word.as_str().map(str::to_owned))
        .unwrap_or_default()
}
