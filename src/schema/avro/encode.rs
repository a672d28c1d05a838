//! From JSON to Avro's binary form, in one pass over the text.

use std::ops::Range;

use super::{
    Avro, Field, Kind, TypeId,
    scalars::{self, BytesAs, write_bytes, write_long},
};
use crate::{
    json::{self, Scanner},
    model::{quote, suggest},
    schema::{Dialect, MAX_DEPTH, Misfit},
};

/// Defaults can make a small value large.
const MAX_ENCODED_BYTES: usize = 64 << 20;
/// How many times over a value may be read while the branches of its unions are tried. Nested unions of similar
/// records could otherwise take time that doubles with each level.
const MAX_REREADINGS: usize = 64;

#[derive(Clone, Copy)]
struct Notation {
    wraps_unions: bool,
    bytes_as: BytesAs,
}

const IN_DEFAULTS: Notation = Notation {
    wraps_unions: false,
    bytes_as: BytesAs::Latin1,
};

struct Encoder<'a> {
    avro: &'a Avro,
    out: &'a mut Vec<u8>,
    notation: Notation,
    /// A default can contain a record that has the same default, so the depth of the JSON is no bound.
    depth: usize,
    /// The bytes that failed branches may still read.
    allowance: usize,
}

impl Avro {
    pub fn encode(&self, json: &[u8], dialect: Dialect, out: &mut Vec<u8>) -> Result<(), Misfit> {
        let notation = match dialect {
            Dialect::Plain => Notation {
                wraps_unions: false,
                bytes_as: BytesAs::Base64,
            },
            Dialect::AvroJson => Notation {
                wraps_unions: true,
                bytes_as: BytesAs::Latin1,
            },
        };
        let allowance = MAX_REREADINGS * (json.len() + 1024);
        let mut scanner = Scanner::new(json, MAX_DEPTH);
        Encoder {
            avro: self,
            out,
            notation,
            depth: 0,
            allowance,
        }
        .value(self.root, &mut scanner)?;
        Ok(scanner.finish()?)
    }
}

impl<'a> Encoder<'a> {
    fn kind(&self, id: TypeId) -> &'a Kind {
        &self.avro.types[id].kind
    }

    fn value(&mut self, id: TypeId, scanner: &mut Scanner) -> Result<(), Misfit> {
        match (self.kind(id), scanner.peek()) {
            (Kind::Union(branches), _) if self.notation.wraps_unions => {
                self.wrapped_union(branches, scanner)
            }
            (Kind::Union(branches), _) => self.bare_union(branches, scanner),
            (Kind::Record(fields), Some(b'{')) => self.record(fields, scanner),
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
            (kind, _) => scalars::encode(kind, scanner.value()?, self.notation.bytes_as, self.out)
                .map_err(Misfit::new),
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
    fn record(&mut self, fields: &[Field], scanner: &mut Scanner) -> Result<(), Misfit> {
        let start = self.out.len();
        // The first `in_order` fields are in place, up to `ordered_end`. Any others are listed with their bytes.
        let mut in_order = 0;
        let mut ordered_end = start;
        let mut others: Vec<(usize, Range<usize>)> = Vec::new();
        scanner.members(|scanner, name| {
            let expected = others.last().map_or(in_order, |(index, _)| index + 1);
            let is_named = |index: &usize| fields[*index].name.as_bytes() == &*name;
            let Some(index) = (expected..fields.len()).chain(0..expected).find(is_named) else {
                let names: Vec<_> = fields.iter().map(|field| field.name.as_str()).collect();
                let name = String::from_utf8_lossy(&name);
                return Err(Misfit::new(format!(
                    "the record has no such field; {}",
                    suggest(&name, &names)
                ))
                .within(name));
            };
            let field = &fields[index];
            if index < in_order || others.iter().any(|(other, _)| *other == index) {
                return Err(Misfit::new("it is named twice").within(&field.name));
            }
            let field_start = self.out.len();
            self.value(field.type_id, scanner)
                .map_err(|misfit| misfit.within(&field.name))?;
            if index == in_order && others.is_empty() {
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
                    .map_err(|misfit| misfit.within(&field.name))?,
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
            (None, Kind::Union(branches)) if takes_null(branches) => b"null",
            (None, _) => return Err(Misfit::new("it is missing, and the field has no default")),
        };
        self.allowance = self.allowance.saturating_sub(usize::from(self.depth > 0));
        if self.depth >= MAX_DEPTH || self.out.len() > MAX_ENCODED_BYTES || self.allowance == 0 {
            return Err(Misfit::new(
                "the schema's defaults make the value too deep or too large",
            ));
        }
        let notation = std::mem::replace(&mut self.notation, IN_DEFAULTS);
        self.depth += 1;
        let result = self.value(field.type_id, &mut Scanner::new(default, MAX_DEPTH));
        self.depth -= 1;
        self.notation = notation;
        result
    }

    fn bare_union(&mut self, branches: &[TypeId], scanner: &mut Scanner) -> Result<(), Misfit> {
        let first_byte = scanner.peek().unwrap_or_default();
        let start = self.out.len();
        let mut misfits = Vec::new();
        for preference in 0..PREFERENCES {
            for (index, &branch) in branches.iter().enumerate() {
                if preference_for(self.kind(branch), first_byte) != Some(preference) {
                    continue;
                }
                let mut attempt = scanner.clone();
                write_long(index as i64, self.out);
                let Err(misfit) = self.value(branch, &mut attempt) else {
                    *scanner = attempt;
                    return Ok(());
                };
                self.out.truncate(start);
                self.allowance = self
                    .allowance
                    .saturating_sub(1 + attempt.position() - scanner.position());
                if self.allowance == 0 {
                    return Err(Misfit::new("too many branches of nested unions look alike"));
                }
                misfits.push((attempt.position(), misfit));
            }
        }
        // The branch that got furthest is the one that the sender most likely meant.
        match misfits
            .into_iter()
            .rev()
            .max_by_key(|(position, _)| *position)
        {
            Some((_, misfit)) => Err(misfit),
            None => {
                let expected: Vec<_> = branches
                    .iter()
                    .map(|&branch| scalars::expected(self.kind(branch)))
                    .collect();
                Err(Misfit::new(format!(
                    "expected {}, found {}",
                    expected.join(" or "),
                    json::kind(scanner.value()?)
                )))
            }
        }
    }

    fn wrapped_union(&mut self, branches: &[TypeId], scanner: &mut Scanner) -> Result<(), Misfit> {
        let names = || {
            branches
                .iter()
                .map(|&branch| self.avro.types[branch].name.as_str())
        };
        let unwrapped = || {
            let example = names().find(|name| *name != "null").unwrap_or_default();
            Misfit::new(format!(
                "Avro's JSON names a union's branch, as in {{\"{example}\": ...}}"
            ))
        };
        match scanner.peek() {
            Some(b'n') => return self.bare_union(branches, scanner),
            Some(b'{') => {}
            _ => return Err(unwrapped()),
        }
        let mut chosen = None;
        scanner.clone().members(|scanner, name| {
            let is_short_name = |full: &str| {
                full.rsplit('.')
                    .next()
                    .is_some_and(|short| short.as_bytes() == &*name)
            };
            let index = names()
                .position(|full| full.as_bytes() == &*name)
                .or_else(|| names().position(is_short_name));
            match index {
                Some(index) if chosen.replace(index).is_none() => Ok(scanner.value().map(drop)?),
                Some(_) => Err(unwrapped()),
                None => Err(Misfit::new(format!(
                    "{} is no branch of the union; {}",
                    quote(&name),
                    unwrapped().cause
                ))),
            }
        })?;
        let index = chosen.ok_or_else(unwrapped)?;
        write_long(index as i64, self.out);
        scanner.members(|scanner, _| self.value(branches[index], scanner))
    }
}

const PREFERENCES: u8 = 3;

/// Whether a JSON value that begins with this byte can be of this kind, and in which round it is tried. An exact type
/// comes before a float, and a string before bytes that it would happen to be the base64 of.
fn preference_for(kind: &Kind, first_byte: u8) -> Option<u8> {
    let is_number = matches!(first_byte, b'-' | b'0'..=b'9');
    match (kind, first_byte) {
        (Kind::Null, b'n')
        | (Kind::Boolean, b't' | b'f')
        | (Kind::Array(_), b'[')
        | (Kind::Record(_), b'{') => Some(0),
        (Kind::Map(_), b'{') => Some(1),
        (Kind::Int | Kind::Long, _) if is_number => Some(0),
        (
            Kind::Decimal { .. }
            | Kind::Date
            | Kind::Time(_)
            | Kind::Timestamp(_)
            | Kind::LocalTimestamp(_),
            _,
        ) if is_number => Some(0),
        (Kind::Double, _) if is_number => Some(1),
        (Kind::Float, _) if is_number => Some(2),
        (Kind::String | Kind::Enum(_) | Kind::UuidString | Kind::UuidBytes(_), b'"') => Some(0),
        (Kind::Date | Kind::Time(_) | Kind::Timestamp(_) | Kind::LocalTimestamp(_), b'"') => {
            Some(0)
        }
        (Kind::Decimal { .. } | Kind::Double | Kind::Float, b'"') => Some(1),
        (Kind::Bytes(_), b'"') => Some(2),
        _ => None,
    }
}
