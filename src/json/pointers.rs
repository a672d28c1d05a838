//! Picks out the values of any number of JSON pointers while a document is being validated.

use super::{Error, Scanner};

/// One registered pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot(usize);

#[derive(Clone, Debug, Default)]
struct Node {
    pointer: String,
    name: Vec<u8>,
    index: Option<usize>,
    children: Vec<usize>,
}

/// A tree of pointers; node 0 is the whole document.
#[derive(Clone, Debug)]
pub struct Pointers(Vec<Node>);

impl Default for Pointers {
    fn default() -> Self {
        Self(vec![Node::default()])
    }
}

/// What one document holds at each pointer. It is reused from event to event.
#[derive(Debug, Default)]
pub struct Found<'a> {
    values: Vec<Option<&'a [u8]>>,
    twice: Option<Slot>,
}

impl<'a> Found<'a> {
    pub fn get(&self, slot: Slot) -> Option<&'a [u8]> {
        self.values.get(slot.0).copied().flatten()
    }

    /// A pointer whose member the document names twice; parsers disagree on which one counts.
    pub fn twice(&self) -> Option<Slot> {
        self.twice
    }

    pub fn clear(&mut self) {
        self.values.clear();
        self.twice = None;
    }
}

impl Pointers {
    pub fn add(&mut self, pointer: &str) -> Result<Slot, String> {
        let Some(path) = pointer.strip_prefix('/') else {
            return Err(format!(
                "`{pointer}` is not a JSON pointer, which starts with a slash: `/{pointer}`"
            ));
        };
        let mut node = 0;
        for token in path.split('/') {
            if token
                .split('~')
                .skip(1)
                .any(|rest| !rest.starts_with(['0', '1']))
            {
                return Err(format!(
                    "in the pointer `{pointer}`, write `~` as `~0` and a `/` inside a name as `~1`"
                ));
            }
            let name = token.replace("~1", "/").replace("~0", "~");
            let known = self.0[node]
                .children
                .iter()
                .copied()
                .find(|&child| self.0[child].name == name.as_bytes());
            node = known.unwrap_or_else(|| {
                let child = self.0.len();
                let pointer = format!("{}/{token}", self.0[node].pointer);
                let index = name
                    .parse()
                    .ok()
                    .filter(|index: &usize| index.to_string() == name);
                self.0.push(Node {
                    pointer,
                    name: name.into_bytes(),
                    index,
                    children: Vec::new(),
                });
                self.0[node].children.push(child);
                child
            });
        }
        Ok(Slot(node))
    }

    pub fn is_empty(&self) -> bool {
        self.0.len() == 1
    }

    pub fn text(&self, slot: Slot) -> &str {
        &self.0[slot.0].pointer
    }

    /// Reads the scanner's next value, fills `found` from it and returns its text.
    pub fn read<'a>(
        &self,
        scanner: &mut Scanner<'a>,
        found: &mut Found<'a>,
    ) -> Result<&'a [u8], Error> {
        found.clear();
        found.values.resize(self.0.len(), None);
        self.visit(0, scanner, found).inspect_err(|_| found.clear())
    }

    /// Like [`Self::read`], for text that must be exactly one value.
    pub fn read_whole<'a>(
        &self,
        text: &'a [u8],
        max_depth: usize,
        found: &mut Found<'a>,
    ) -> Result<&'a [u8], Error> {
        let mut scanner = Scanner::new(text, max_depth);
        let value = self.read(&mut scanner, found)?;
        scanner
            .finish()
            .map(|()| value)
            .inspect_err(|_| found.clear())
    }

    fn visit<'a>(
        &self,
        node: usize,
        scanner: &mut Scanner<'a>,
        found: &mut Found<'a>,
    ) -> Result<&'a [u8], Error> {
        let children = &self.0[node].children;
        let mut descend = |scanner: &mut Scanner<'a>, child: Option<&usize>| match child {
            Some(&child) => self.visit(child, scanner, found).map(drop),
            None => scanner.value().map(drop),
        };
        let value = scanner.capture(|scanner| match scanner.peek() {
            Some(b'{') if !children.is_empty() => scanner.members(|scanner, name| {
                descend(
                    scanner,
                    children.iter().find(|&&child| self.0[child].name == *name),
                )
            }),
            Some(b'[') if !children.is_empty() => {
                let mut indexes = 0..;
                scanner.elements(|scanner| {
                    let index = indexes.next();
                    descend(
                        scanner,
                        children.iter().find(|&&child| self.0[child].index == index),
                    )
                })
            }
            _ => descend(scanner, None),
        })?;
        if found.values[node].replace(value).is_some() {
            found.twice = Some(Slot(node));
        }
        Ok(value)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, value::RawValue};

    use super::*;
    use crate::testing::{damaged, seeded};

    fn documents() -> impl Strategy<Value = Value> {
        let leaf = prop_oneof![
            Just(Value::Null),
            any::<bool>().prop_map(Value::from),
            any::<i64>().prop_map(Value::from),
            "[a-c\"\\\\\n é😀]{0,20}".prop_map(Value::from),
        ];
        leaf.prop_recursive(4, 40, 4, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
                prop::collection::btree_map("[ab0/\"]", inner, 0..4).prop_map(Value::from_iter),
            ]
        })
    }

    proptest! {
            #![proptest_config(seeded(1000))]

            #[test]
            fn finds_what_serde_json_finds(document in documents(), paths in prop::collection::vec("(/(a|b|0|1|~1|\")){1,3}", 1..5)) {
                let mut pointers = Pointers::default();
                let slots: Vec<_> = paths.iter().map(|path| pointers.add(path).unwrap()).collect();
    let text = format!("{document:#}");
    let mut found = Found::default();
                pointers.read_whole(text.as_bytes(), 512, &mut found).unwrap();
                for (path, slot) in paths.iter().zip(slots) {
                    let ours = found.get(slot).map(|raw| serde_json::from_slice::<Value>(raw).unwrap());
                    prop_assert_eq!(ours.as_ref(), document.pointer(path));
                }
            }

            #[test]
            fn accepts_what_serde_json_accepts(document in documents(), seed: u64) {
                let text = String::from_utf8_lossy(&damaged(document.to_string().as_bytes(), seed)).into_owned();
                let ours = Pointers::default().read_whole(text.as_bytes(), 512, &mut Found::default());
                prop_assert_eq!(ours.is_ok(), serde_json::from_str::<&RawValue>(&text).is_ok(), "{}", text);
            }
        }
}
