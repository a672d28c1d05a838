//! From Avro's binary form to the plain JSON that a caller would send for it.

use base64::{Engine, engine::general_purpose::STANDARD};
use num_bigint::{BigInt, Sign};

use super::{Avro, Kind, TypeId, scalars::write_bytes};
use crate::{json, schema::MAX_DEPTH};

/// A few bytes can claim any number of items that take no space, such as nulls.
const MAX_DECODED_BYTES: usize = 16 << 20;
const MAX_DECIMAL_BYTES: usize = 2000;
const CUT_SHORT: &str = "it ends before its schema does";

pub fn read_long(bytes: &mut &[u8]) -> Result<i64, String> {
    let mut zigzag: u64 = 0;
    for shift in (0..64).step_by(7) {
        let byte = *bytes.split_off_first().ok_or(CUT_SHORT)?;
        zigzag |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64));
        }
    }
    Err("a number is too long".into())
}

struct Decoder<'a> {
    avro: &'a Avro,
    rest: &'a [u8],
    out: Vec<u8>,
    names_branches: bool,
}

impl Avro {
    /// `names_branches` wraps the values of unions whose branches look alike.
    pub fn decode(&self, payload: &[u8], names_branches: bool) -> Result<Vec<u8>, String> {
        let mut with_length = Vec::new();
        if self.is_just_bytes() {
            write_bytes(payload, &mut with_length);
        }
        let mut decoder = Decoder {
            avro: self,
            rest: if self.is_just_bytes() {
                &with_length
            } else {
                payload
            },
            names_branches,
            out: Vec::new(),
        };
        decoder.value(self.root, 0)?;
        Ok(decoder.out)
    }
}

impl<'a> Decoder<'a> {
    fn bytes(&mut self, size: Option<usize>) -> Result<&'a [u8], String> {
        let size = match size {
            Some(size) => size,
            None => read_long(&mut self.rest)? as usize,
        };
        Ok(self.rest.split_off(..size).ok_or(CUT_SHORT)?)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], String> {
        Ok(self.bytes(Some(N))?.try_into().map_err(|_| CUT_SHORT)?)
    }

    fn one_of<T>(&mut self, choices: &'a [T]) -> Result<&'a T, String> {
        Ok(choices
            .get(read_long(&mut self.rest)? as usize)
            .ok_or("an index is out of its range")?)
    }

    fn string(&mut self, text: &[u8]) {
        json::write_string(&mut self.out, String::from_utf8_lossy(text).as_bytes());
    }

    fn value(&mut self, id: TypeId, depth: usize) -> Result<(), String> {
        if depth > 2 * MAX_DEPTH || self.out.len() > MAX_DECODED_BYTES {
            return Err("it is too deep or too large to show".into());
        }
        let text = match &self.avro.types[id].kind {
            Kind::Null => "null".into(),
            Kind::Boolean => (self.array()? != [0]).to_string(),
            Kind::Int
            | Kind::Long
            | Kind::Date
            | Kind::Time(_)
            | Kind::Timestamp(_)
            | Kind::LocalTimestamp(_) => read_long(&mut self.rest)?.to_string(),
            Kind::Float => float(format!("{:?}", f32::from_le_bytes(self.array()?))),
            Kind::Double => float(format!("{:?}", f64::from_le_bytes(self.array()?))),
            Kind::Bytes(size) => format!("\"{}\"", STANDARD.encode(self.bytes(*size)?)),
            Kind::Enum(symbols) => {
                let symbol = self.one_of(&symbols.list)?;
                self.string(symbol.as_bytes());
                return Ok(());
            }
            Kind::Decimal { scale, size, .. } => decimal(self.bytes(*size)?, *scale)?,
            Kind::UuidBytes(size) => {
                let bytes = self.bytes(*size)?;
                let hex = (bytes.len() == 16)
                    .then(|| const_hex::encode(bytes))
                    .ok_or("a UUID has 16 bytes")?;
                format!(
                    "\"{}-{}-{}-{}-{}\"",
                    &hex[..8],
                    &hex[8..12],
                    &hex[12..16],
                    &hex[16..20],
                    &hex[20..]
                )
            }
            Kind::String | Kind::UuidString => {
                let text = self.bytes(None)?;
                self.string(text);
                return Ok(());
            }
            Kind::Union(union) => {
                let branch = *self.one_of(&union.branches)?;
                let name = &self.avro.types[branch].name;
                if !self.names_branches || !union.has_lookalikes || name == "null" {
                    return self.value(branch, depth + 1);
                }
                self.out.push(b'{');
                self.string(name.as_bytes());
                self.out.push(b':');
                self.value(branch, depth + 1)?;
                "}".into()
            }
            Kind::Array(item) => return self.items(*b"[]", *item, depth),
            Kind::Map(item) => return self.items(*b"{}", *item, depth),
            Kind::Record(record) => {
                self.out.push(b'{');
                for (index, field) in record.fields.iter().enumerate() {
                    self.out.extend((index > 0).then_some(b','));
                    self.string(record.names.list[index].as_bytes());
                    self.out.push(b':');
                    self.value(field.type_id, depth + 1)?;
                }
                "}".into()
            }
        };
        self.out.extend(text.bytes());
        Ok(())
    }

    fn items(&mut self, [open, close]: [u8; 2], item: TypeId, depth: usize) -> Result<(), String> {
        self.out.push(open);
        let start = self.out.len();
        loop {
            let count = read_long(&mut self.rest)?;
            if count == 0 {
                break;
            }
            // A negative count is followed by the block's size in bytes.
            if count < 0 {
                read_long(&mut self.rest)?;
            }
            for _ in 0..count.unsigned_abs() {
                self.out.extend((self.out.len() > start).then_some(b','));
                if open == b'{' {
                    let name = self.bytes(None)?;
                    self.string(name);
                    self.out.push(b':');
                }
                self.value(item, depth + 1)?;
            }
        }
        self.out.push(close);
        Ok(())
    }
}

fn float(text: String) -> String {
    match text.as_str() {
        "NaN" | "inf" | "-inf" => format!("\"{}\"", text.replace("inf", "Infinity")),
        _ => text,
    }
}

fn decimal(bytes: &[u8], scale: usize) -> Result<String, String> {
    if bytes.len().max(scale) > MAX_DECIMAL_BYTES {
        return Err("a decimal is too long to show".into());
    }
    let unscaled = BigInt::from_signed_bytes_be(bytes);
    let sign = if unscaled.sign() == Sign::Minus {
        "-"
    } else {
        ""
    };
    let digits = format!(
        "{:0>width$}",
        unscaled.magnitude().to_string(),
        width = scale + 1
    );
    let (whole, fraction) = digits.split_at(digits.len() - scale);
    let point = if scale > 0 { "." } else { "" };
    Ok(format!("{sign}{whole}{point}{fraction}"))
}
