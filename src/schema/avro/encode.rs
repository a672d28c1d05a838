//! From JSON to Avro's binary form, in one pass over the text.

use std::ops::Range;

use hashbrown::HashSet;

use super::{
    Avro, Field, Kind, Record, TypeId,
    scalars::{self, write_bytes, write_long},
};
use crate::{
    json::Scanner,
    schema::{Dialect, MAX_DEPTH, Misfit},
};

/// Defaults can make a small value large.
const MAX_ENCODED_BYTES: usize = 64 << 20;
/// How many times over a value may be read while the branches of its unions are tried. Nested unions of similar
/// records could otherwise take time that doubles with each level.
const MAX_REREADINGS: usize = 64;

/// A default may take no bytes, so the size alone does not bound the work.
const MAX_DEFAULTS: usize = 4 << 20;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Notation {
    Sent(Dialect),
    /// In a schema's defaults, unions are bare and each character of a string is one byte.
    Default,
}

pub(super) struct Encoder<'a> {
    pub avro: &'a Avro,
    pub out: &'a mut Vec<u8>,
    pub notation: Notation,
    /// A default can contain a record that has the same default, so the depth of the JSON is no bound.
    depth: usize,
    /// The bytes that the branches of unions may still read in vain.
    pub allowance: usize,
    /// How many absent fields have been filled in.
    pub defaults: usize,
    /// The stretches of plain JSON that only name a union's branch.
    pub wrappers: Vec<Range<usize>>,
}

impl Avro {
    /// Returns the stretches of `json` that only name a branch.
    pub fn encode(
        &self,
        json: &[u8],
        dialect: Dialect,
        out: &mut Vec<u8>,
    ) -> Result<Vec<Range<usize>>, Misfit> {
        let start = out.len();
        let mut scanner = Scanner::new(json, MAX_DEPTH);
        let mut encoder = Encoder {
            avro: self,
            out,
            notation: Notation::Sent(dialect),
            depth: 0,
            allowance: MAX_REREADINGS * (json.len() + 1024),
            defaults: 0,
            wrappers: Vec::new(),
        };
        encoder.value(self.root, &mut scanner)?;
        scanner.finish()?;
        let wrappers = encoder.wrappers;
        if self.is_just_bytes() {
            let length = 1 + out[start..]
                .iter()
                .take_while(|&&byte| byte >= 0x80)
                .count();
            out.drain(start..start + length);
        }
        Ok(wrappers)
    }
}

impl<'a> Encoder<'a> {
    pub fn kind(&self, id: TypeId) -> &'a Kind {
        &self.avro.types[id].kind
    }

    pub fn value(&mut self, id: TypeId, scanner: &mut Scanner) -> Result<(), Misfit> {
        match (self.kind(id), scanner.peek()) {
            (Kind::Union(union), _) => self.union(union, scanner),
            (Kind::Record(record), Some(b'{')) => self.record(record, scanner),
            (&Kind::Array(item), Some(b'[')) => {
                let start = self.out.len();
                let mut count = 0;
                scanner.elements(|scanner| {
                    count += 1;
                    self.value(item, scanner)
                        .map_err(|misfit| misfit.within(count - 1))
                })?;
                self.close_block(start, count);
                Ok(())
            }
            (&Kind::Map(item), Some(b'{')) => {
                let start = self.out.len();
                let mut count = 0;
                scanner.members(|scanner, name| {
                    count += 1;
                    write_bytes(&name, self.out);
                    self.value(item, scanner)
                        .map_err(|misfit| misfit.within(String::from_utf8_lossy(&name)))
                })?;
                self.close_block(start, count);
                Ok(())
            }
            (kind, _) => scalars::encode(kind, scanner.value()?, self.notation, self.out),
        }
    }

    /// Puts the count in front of the items that begin at `start`, and ends the list.
    fn close_block(&mut self, start: usize, count: i64) {
        if count > 0 {
            let items_end = self.out.len();
            write_long(count, self.out);
            let count_length = self.out.len() - items_end;
            self.out[start..].rotate_right(count_length);
        }
        self.out.push(0);
    }

    /// Members are written as they come. Only if that is not the schema's order are they sorted afterwards.
    fn record(&mut self, record: &Record, scanner: &mut Scanner) -> Result<(), Misfit> {
        let fields = &record.fields;
        let names = &record.names.list;
        let start = self.out.len();
        // The first `in_order` fields are in place, up to `ordered_end`. Any others are listed with their bytes.
        let mut in_order = 0;
        let mut ordered_end = start;
        let mut others: Vec<(usize, Range<usize>)> = Vec::new();
        let mut seen = HashSet::new();
        scanner.members(|scanner, name| {
            let expected = others.last().map_or(in_order, |(index, _)| index + 1);
            let index = match names.get(expected) {
                Some(next) if next.as_bytes() == &*name => expected,
                _ => *record.names.places.get(&*name).ok_or_else(|| {
                    let name = String::from_utf8_lossy(&name);
                    Misfit::unknown("the record has no such field", &name, names).within(name)
                })?,
            };
            let is_in_order = index == in_order && others.is_empty();
            if !is_in_order && (index < in_order || !seen.insert(index)) {
                return Err(Misfit::new("it is named twice").within(&names[index]));
            }
            let field_start = self.out.len();
            self.value(fields[index].type_id, scanner)
                .map_err(|misfit| misfit.within(&names[index]))?;
            if is_in_order {
                in_order += 1;
                ordered_end = self.out.len();
            } else {
                others.push((
                    index,
                    field_start - ordered_end..self.out.len() - ordered_end,
                ));
            }
            Ok(())
        })?;
        if in_order == fields.len() {
            return Ok(());
        }
        let unsorted = self.out.split_off(ordered_end);
        others.sort_by_key(|(index, _)| *index);
        let mut others = others.into_iter().peekable();
        for (index, field) in fields.iter().enumerate().skip(in_order) {
            match others.next_if(|(other, _)| *other == index) {
                Some((_, bytes)) => self.out.extend_from_slice(&unsorted[bytes]),
                None => self
                    .absent(field)
                    .map_err(|misfit| misfit.within(&names[index]))?,
            }
        }
        Ok(())
    }

    fn absent(&mut self, field: &Field) -> Result<(), Misfit> {
        let takes_null = |branches: &[TypeId]| {
            branches
                .iter()
                .any(|&branch| matches!(self.kind(branch), Kind::Null))
        };
        let default = match (&field.default, self.kind(field.type_id)) {
            (Some(default), _) => default.as_slice(),
            (None, Kind::Union(union)) if takes_null(&union.branches) => b"null",
            (None, _) => return Err(Misfit::new("it is missing, and the field has no default")),
        };
        self.defaults += 1;
        if self.depth >= MAX_DEPTH
            || self.out.len() > MAX_ENCODED_BYTES
            || self.defaults > MAX_DEFAULTS
        {
            return Err(Misfit::new(
                "the schema's defaults make the value too deep or too large",
            ));
        }
        let notation = std::mem::replace(&mut self.notation, Notation::Default);
        self.depth += 1;
        let result = self.value(field.type_id, &mut Scanner::new(default, MAX_DEPTH));
        self.depth -= 1;
        self.notation = notation;
        result.map_err(|mut misfit| {
            if self.depth == 0 {
                misfit
                    .cause
                    .insert_str(0, "it is missing, and the schema's default does not fit: ");
            }
            misfit
        })
    }
}
