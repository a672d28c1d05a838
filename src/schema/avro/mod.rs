//! Avro. `apache-avro` parses a schema, and values go straight from their JSON text to Avro's binary form, so that
//! no number passes through a float and no tree is built for each event.

mod decode;
mod encode;
mod scalars;

use std::collections::HashMap;

use apache_avro::{
    Schema,
    schema::{InnerDecimalSchema, Name, UuidSchema},
};

pub use self::{decode::read_long, scalars::write_long};
use super::check_json;
use crate::config::RegisteredSchema;

/// An index into [`Avro::types`]. Types refer to each other in this way, since a record may contain itself.
type TypeId = usize;

pub struct Avro {
    types: Vec<Type>,
    root: TypeId,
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
    Enum(Vec<String>),
    Array(TypeId),
    Map(TypeId),
    Union(Vec<TypeId>),
    Record(Vec<Field>),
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

struct Field {
    name: String,
    type_id: TypeId,
    /// As JSON text.
    default: Option<Vec<u8>>,
}

#[derive(Default)]
struct Compiler {
    types: Vec<Type>,
    named: HashMap<String, TypeId>,
}

impl Avro {
    pub fn compile(schema: &RegisteredSchema) -> Result<Self, String> {
        let references: Vec<_> = schema.references.iter().map(|(_, text)| text).collect();
        for text in references.iter().chain([&&schema.text]) {
            check_json(text.as_bytes()).map_err(|misfit| misfit.cause)?;
        }
        let (root, referenced) = Schema::parse_str_with_list(&schema.text, references)
            .map_err(|error| error.to_string())?;
        let mut compiler = Compiler::default();
        for schema in &referenced {
            compiler.add(schema);
        }
        let root = compiler.add(&root);
        Ok(Self {
            types: compiler.types,
            root,
        })
    }

    pub fn record_name(&self) -> Option<&str> {
        let root = &self.types[self.root];
        matches!(root.kind, Kind::Record(_)).then_some(&root.name)
    }

    pub fn only_field(&self) -> Option<&str> {
        match &self.types[self.root].kind {
            Kind::Record(fields) if fields.len() == 1 => Some(&fields[0].name),
            _ => None,
        }
    }
}

impl Compiler {
    fn push(&mut self, name: &str, kind: Kind) -> TypeId {
        self.types.push(Type {
            name: name.to_owned(),
            kind,
        });
        self.types.len() - 1
    }

    /// A named type has one place, whether its definition or a use of it comes first.
    fn place_of(&mut self, name: &Name) -> TypeId {
        let name = name.fullname(None);
        if let Some(&id) = self.named.get(&name) {
            return id;
        }
        // Until it is defined it is an empty union, which no value fits.
        let id = self.push(&name, Kind::Union(Vec::new()));
        self.named.insert(name, id);
        id
    }

    fn define(&mut self, name: &Name, kind: Kind) -> TypeId {
        let id = self.place_of(name);
        self.types[id].kind = kind;
        id
    }

    fn add(&mut self, schema: &Schema) -> TypeId {
        let (name, kind) = match schema {
            Schema::Null => ("null", Kind::Null),
            Schema::Boolean => ("boolean", Kind::Boolean),
            Schema::Int => ("int", Kind::Int),
            Schema::Long => ("long", Kind::Long),
            Schema::Float => ("float", Kind::Float),
            Schema::Double => ("double", Kind::Double),
            Schema::String => ("string", Kind::String),
            Schema::Bytes | Schema::BigDecimal => ("bytes", Kind::Bytes(None)),
            Schema::Date => ("int", Kind::Date),
            Schema::TimeMillis => ("int", Kind::Time(MILLISECOND)),
            Schema::TimeMicros => ("long", Kind::Time(MICROSECOND)),
            Schema::TimestampMillis => ("long", Kind::Timestamp(MILLISECOND)),
            Schema::TimestampMicros => ("long", Kind::Timestamp(MICROSECOND)),
            Schema::TimestampNanos => ("long", Kind::Timestamp(1)),
            Schema::LocalTimestampMillis => ("long", Kind::LocalTimestamp(MILLISECOND)),
            Schema::LocalTimestampMicros => ("long", Kind::LocalTimestamp(MICROSECOND)),
            Schema::LocalTimestampNanos => ("long", Kind::LocalTimestamp(1)),
            Schema::Uuid(UuidSchema::String) => ("string", Kind::UuidString),
            Schema::Uuid(UuidSchema::Bytes) => ("bytes", Kind::UuidBytes(None)),
            Schema::Array(array) => ("array", Kind::Array(self.add(&array.items))),
            Schema::Map(map) => ("map", Kind::Map(self.add(&map.types))),
            Schema::Union(union) => (
                "union",
                Kind::Union(
                    union
                        .variants()
                        .iter()
                        .map(|branch| self.add(branch))
                        .collect(),
                ),
            ),
            Schema::Decimal(decimal) => {
                let kind = |size| Kind::Decimal {
                    precision: decimal.precision.get(),
                    scale: decimal.scale,
                    size,
                };
                match &decimal.inner {
                    InnerDecimalSchema::Bytes => ("bytes", kind(None)),
                    InnerDecimalSchema::Fixed(fixed) => {
                        return self.define(&fixed.name, kind(Some(fixed.size)));
                    }
                }
            }
            Schema::Ref { name } => return self.place_of(name),
            Schema::Uuid(UuidSchema::Fixed(fixed)) => {
                return self.define(&fixed.name, Kind::UuidBytes(Some(fixed.size)));
            }
            Schema::Fixed(fixed) | Schema::Duration(fixed) => {
                return self.define(&fixed.name, Kind::Bytes(Some(fixed.size)));
            }
            Schema::Enum(choice) => {
                return self.define(&choice.name, Kind::Enum(choice.symbols.clone()));
            }
            Schema::Record(record) => {
                let mut fields = Vec::new();
                for field in &record.fields {
                    fields.push(Field {
                        name: field.name.clone(),
                        type_id: self.add(&field.schema),
                        default: field
                            .default
                            .as_ref()
                            .map(|default| default.to_string().into_bytes()),
                    });
                }
                return self.define(&record.name, Kind::Record(fields));
            }
        };
        self.push(name, kind)
    }
}
