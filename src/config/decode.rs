//! Decodes the tree with serde, and goes on after a fault so that one run reports them all.

use std::fmt::{self, Display};

use serde::de::{
    self, DeserializeOwned, DeserializeSeed, Error as _, IntoDeserializer, Visitor,
    value::MapAccessDeserializer,
};

use super::{
    At, ConfigErrors,
    tree::{Node, Value},
};
use crate::model::{closest, suggest};

const MAX_FAULTS: usize = 200;

/// Each setting that fails is reported and dropped, and decoding starts again without it.
pub fn decode<T: DeserializeOwned>(mut root: Node, errors: &mut ConfigErrors) -> Option<T> {
    for _ in 0..MAX_FAULTS {
        let error = match T::deserialize(&root) {
            Ok(decoded) => return Some(decoded),
            Err(error) => error,
        };
        let parent_of = |path: &[String]| {
            path.iter()
                .rev()
                .fold(At::default(), |at, step| at.to(step))
        };
        let at = parent_of(&error.path);
        errors.add(
            &error.missing.map_or(at.clone(), |name| at.to(name)),
            &error.message,
        );
        if let Some(meant) = error.meant {
            errors.dropped.push(parent_of(&error.path[1..]).to(meant));
        }
        if error.path.is_empty() {
            return None;
        }
        root.remove(at.steps());
        errors.dropped.push(at);
    }
    None
}

#[derive(Debug, Default)]
pub struct Error {
    message: String,
    /// From the faulty setting up to the root.
    path: Vec<String>,
    missing: Option<&'static str>,
    /// The name that a misspelt one probably stands for.
    meant: Option<&'static str>,
}

impl Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl de::Error for Error {
    fn custom<T: Display>(message: T) -> Self {
        Self {
            message: message.to_string(),
            ..Self::default()
        }
    }

    fn unknown_field(name: &str, known: &'static [&'static str]) -> Self {
        let meant = closest(name, known.iter().copied());
        Self {
            meant,
            ..Self::custom(format!("unknown setting; {}", suggest(name, known)))
        }
    }

    fn unknown_variant(name: &str, known: &'static [&'static str]) -> Self {
        Self::custom(format!("unknown choice `{name}`; {}", suggest(name, known)))
    }

    fn missing_field(name: &'static str) -> Self {
        Self {
            missing: Some(name),
            ..Self::custom("this setting is required")
        }
    }
}

impl Error {
    fn under(mut self, step: impl Display) -> Self {
        self.path.push(step.to_string());
        self
    }
}

impl Node {
    fn mismatch(&self, expected: &str) -> Error {
        let found = match &self.value {
            Value::Null => "nothing",
            Value::Text { .. } => "other text",
            Value::List(_) => "a list",
            Value::Map(_) => "a map (text that starts with `{` needs quotes)",
        };
        Error::custom(format!("expected {expected}, found {found}"))
    }

    fn parsed<T: std::str::FromStr>(&self, expected: &str) -> Result<T, Error> {
        let Value::Text { text, .. } = &self.value else {
            return Err(self.mismatch(expected));
        };
        text.parse()
            .map_err(|_| Error::custom(format!("expected {expected}")))
    }
}

macro_rules! from_text {
    ($($method:ident $visit:ident $expected:literal,)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            visitor.$visit(self.parsed($expected)?)
        }
    )*};
}

impl<'de> de::Deserializer<'de> for &Node {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match &self.value {
            Value::Null => visitor.visit_unit(),
            Value::Text { text, .. } => visitor.visit_str(text),
            Value::List(items) => visitor.visit_seq(Items(items.iter())),
            Value::Map(entries) => visitor.visit_map(Entries(entries)),
        }
    }

    from_text! {
        deserialize_u32 visit_u32 "a whole number from 0 to 4294967295",
        deserialize_u64 visit_u64 "a whole number that is not negative",
        deserialize_i64 visit_i64 "a whole number",
        deserialize_str visit_string "text",
        deserialize_string visit_string "text",
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let expected = "`true` or `false`";
        // These are YAML 1.2's. `yes` and `no` are text there, so that a country code is no boolean.
        match self.parsed::<String>(expected)?.as_str() {
            "true" | "True" | "TRUE" => visitor.visit_bool(true),
            "false" | "False" | "FALSE" => visitor.visit_bool(false),
            _ => Err(self.mismatch(expected)),
        }
    }

    // An empty setting is an error, never a default: `auth:` with its body commented out must not open the gateway.
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_some(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match &self.value {
            Value::List(_) => self.deserialize_any(visitor),
            _ => Err(self.mismatch("a list such as `[a, b]`")),
        }
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match &self.value {
            Value::Map(entries) => visitor.visit_map(Entries(entries)),
            Value::Null => visitor.visit_map(Entries(&[])),
            _ => Err(self.mismatch("a map of settings")),
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        _: &[&str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_map(visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        choices: &[&str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let expected = || format!("one of `{}`", choices.join("`, `"));
        match &self.value {
            Value::Text {
                text,
                written: Some(written),
            } if !choices.contains(&text.as_str()) => Err(Error::custom(format!(
                "`{written}` does not give {}",
                expected()
            ))),
            Value::Text { text, .. } => visitor.visit_enum(text.as_str().into_deserializer()),
            Value::Map(entries) if entries.len() == 1 => {
                // The choice is dropped whole, since an emptied map would be a second fault.
                let decoded = visitor.visit_enum(MapAccessDeserializer::new(Entries(entries)));
                decoded.map_err(|error| Error::custom(error.message))
            }
            _ => Err(Error::custom(format!("expected exactly {}", expected()))),
        }
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i32 u8 u16 f32 f64 char bytes byte_buf unit unit_struct tuple tuple_struct identifier ignored_any
    }
}

struct Items<'a>(std::slice::Iter<'a, (usize, Node)>);

impl<'de> de::SeqAccess<'de> for Items<'_> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        self.0
            .next()
            .map(|(index, item)| seed.deserialize(item).map_err(|error| error.under(index)))
            .transpose()
    }
}

struct Entries<'a>(&'a [(String, Node)]);

impl<'de> de::MapAccess<'de> for Entries<'_> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        let Some((name, _)) = self.0.first() else {
            return Ok(None);
        };
        seed.deserialize(name.as_str().into_deserializer())
            .map(Some)
            .map_err(|error: Error| error.under(name))
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        let (name, entry) = self
            .0
            .split_off_first()
            .expect("serde asks for a value only after its name");
        seed.deserialize(entry).map_err(|error| error.under(name))
    }
}
