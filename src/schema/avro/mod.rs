//! Avro. Values go straight from their JSON text to Avro's binary form, so that no number passes through a float and
//! no tree is built for each event.

mod decode;
mod encode;
mod parse;
mod scalars;
mod unions;

use std::sync::Arc;

use hashbrown::HashMap;

pub use self::{decode::read_long, scalars::write_long};

/// An index into [`Avro::types`]. Types refer to each other in this way, since a record may contain itself.
type TypeId = usize;

pub struct Avro {
    types: Vec<Type>,
    root: TypeId,
    /// Whether plain JSON may have to name the branch of a union.
    pub has_lookalikes: bool,
}

struct Type {
    /// What Avro's JSON encoding calls it in a union.
    name: String,
    kind: Kind,
}

enum Kind {
    Null,
    Boolean,
    Int,
    Long,
    Float,
    Double,
    String,
    /// With the size of a `fixed`.
    Bytes(Option<usize>),
    Enum(Names),
    Array(TypeId),
    Map(TypeId),
    Union(Union),
    Record(Record),
    Decimal {
        precision: usize,
        scale: usize,
        size: Option<usize>,
    },
    UuidString,
    UuidBytes(Option<usize>),
    Date,
    /// Each of these has the nanoseconds of its unit.
    Time(i128),
    Timestamp(i128),
    LocalTimestamp(i128),
}

const MILLISECOND: i128 = 1_000_000;
const MICROSECOND: i128 = 1_000;

#[derive(Default)]
struct Union {
    branches: Vec<TypeId>,
    /// Whether one value of plain JSON could mean two of them.
    has_lookalikes: bool,
}

struct Record {
    names: Names,
    fields: Vec<Field>,
}

struct Field {
    type_id: TypeId,
    /// As JSON text. It need not fit its type, since registries do not check that.
    default: Option<Vec<u8>>,
}

/// A record's fields or an enum's symbols.
struct Names {
    list: Arc<[String]>,
    places: HashMap<Box<[u8]>, usize>,
}

impl Names {
    fn new(list: Vec<String>) -> Result<Self, String> {
        let mut places = HashMap::with_capacity(list.len());
        for (place, name) in list.iter().enumerate() {
            if places.insert(name.as_bytes().into(), place).is_some() {
                return Err(format!("it has the name `{name}` twice in one type"));
            }
        }
        Ok(Self {
            list: list.into(),
            places,
        })
    }
}

impl Avro {
    pub fn record_name(&self) -> Option<&str> {
        let root = &self.types[self.root];
        matches!(root.kind, Kind::Record(_)).then_some(&root.name)
    }

    pub fn only_field(&self) -> Option<&str> {
        match &self.types[self.root].kind {
            Kind::Record(record) if record.fields.len() == 1 => Some(&record.names.list[0]),
            _ => None,
        }
    }

    /// In Confluent's framing, such a value has no length before it.
    pub fn is_just_bytes(&self) -> bool {
        self.types[self.root].name == "bytes"
    }
}
