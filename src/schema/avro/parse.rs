//! Reads an Avro schema. It is as lenient as Java's parser is in a registry: any text is a name, defaults are not
//! checked, and a logical type that is unknown or does not fit is ignored.

use std::collections::{BTreeSet, HashMap};

use super::{
    Avro, Field, Kind, MICROSECOND, MILLISECOND, Names, Record, Type, TypeId, Union, unions,
};
use crate::{
    config::RegisteredSchema,
    json::{self, Object},
    model::quote,
    schema::check_json,
};

#[derive(Default)]
struct Parser {
    types: Vec<Type>,
    named: HashMap<String, TypeId>,
    /// Names that have been used and not yet defined, which Java allows.
    undefined: BTreeSet<String>,
}

impl Avro {
    pub fn compile(schema: &RegisteredSchema) -> Result<Self, String> {
        let mut parser = Parser::default();
        for (_, text) in &schema.references {
            parser.document(text)?;
        }
        let root = parser.document(&schema.text)?;
        if let Some(name) = parser.undefined.first() {
            return Err(format!(
                "it uses the type {}, which neither it nor a reference defines",
                quote(name)
            ));
        }
        let mut types = parser.types;
        let mut has_lookalikes = false;
        for id in 0..types.len() {
            let is_doubtful = matches!(&types[id].kind, Kind::Union(union) if unions::has_lookalikes(&types, union));
            if let Kind::Union(union) = &mut types[id].kind {
                union.has_lookalikes = is_doubtful;
            }
            has_lookalikes |= is_doubtful;
        }
        Ok(Self {
            types,
            root,
            has_lookalikes,
        })
    }
}

fn text_of(raw: &[u8]) -> Option<String> {
    json::string(raw).map(|text| String::from_utf8_lossy(&text).into_owned())
}

fn required<'a>(object: &Object<'a>, member: &str) -> Result<&'a [u8], String> {
    object
        .get(member)
        .ok_or_else(|| format!("a type or field lacks `{member}`"))
}

fn list<'a>(
    object: &Object<'a>,
    member: &str,
) -> Result<impl Iterator<Item = &'a [u8]> + use<'a>, String> {
    json::elements(required(object, member)?).ok_or_else(|| format!("`{member}` is no list"))
}

fn name_of(object: &Object) -> Result<String, String> {
    text_of(required(object, "name")?).ok_or_else(|| "a `name` is no string".into())
}

fn number(object: &Object, member: &str) -> Option<usize> {
    str::from_utf8(object.get(member)?).ok()?.parse().ok()
}

fn full_name(name: &str, namespace: &str) -> String {
    if name.contains('.') || namespace.is_empty() {
        return name.trim_start_matches('.').to_owned();
    }
    format!("{namespace}.{name}")
}

fn primitive(name: &str) -> Option<Kind> {
    Some(match name {
        "null" => Kind::Null,
        "boolean" => Kind::Boolean,
        "int" => Kind::Int,
        "long" => Kind::Long,
        "float" => Kind::Float,
        "double" => Kind::Double,
        "string" => Kind::String,
        "bytes" => Kind::Bytes(None),
        _ => return None,
    })
}

fn with_logical_type(kind: Kind, object: &Object) -> Kind {
    let logical_type = object.get("logicalType").and_then(text_of);
    match (&kind, logical_type.as_deref().unwrap_or_default()) {
        (Kind::Int, "date") => Kind::Date,
        (Kind::Int, "time-millis") => Kind::Time(MILLISECOND),
        (Kind::Long, "time-micros") => Kind::Time(MICROSECOND),
        (Kind::Long, "timestamp-millis") => Kind::Timestamp(MILLISECOND),
        (Kind::Long, "timestamp-micros") => Kind::Timestamp(MICROSECOND),
        (Kind::Long, "timestamp-nanos") => Kind::Timestamp(1),
        (Kind::Long, "local-timestamp-millis") => Kind::LocalTimestamp(MILLISECOND),
        (Kind::Long, "local-timestamp-micros") => Kind::LocalTimestamp(MICROSECOND),
        (Kind::Long, "local-timestamp-nanos") => Kind::LocalTimestamp(1),
        (Kind::String, "uuid") => Kind::UuidString,
        (&Kind::Bytes(size @ (None | Some(16))), "uuid") => Kind::UuidBytes(size),
        (&Kind::Bytes(size), "decimal") => {
            let scale = object
                .get("scale")
                .map_or(Some(0), |_| number(object, "scale"));
            match (number(object, "precision"), scale) {
                (Some(precision @ 1..), Some(scale)) if scale <= precision => Kind::Decimal {
                    precision,
                    scale,
                    size,
                },
                _ => kind,
            }
        }
        _ => kind,
    }
}

impl Parser {
    fn document(&mut self, text: &str) -> Result<TypeId, String> {
        check_json(text.as_bytes()).map_err(|misfit| misfit.cause)?;
        self.schema(text.as_bytes().trim_ascii(), "")
    }

    fn push(&mut self, name: &str, kind: Kind) -> TypeId {
        self.types.push(Type {
            name: name.to_owned(),
            kind,
        });
        self.types.len() - 1
    }

    /// A named type has one place, whether its definition or a use of it comes first.
    fn place_of(&mut self, name: String) -> TypeId {
        if let Some(&id) = self.named.get(&name) {
            return id;
        }
        let id = self.push(&name, Kind::Null);
        self.undefined.insert(name.clone());
        self.named.insert(name, id);
        id
    }

    fn by_name(&mut self, name: &str, namespace: &str) -> TypeId {
        if let Some(kind) = primitive(name) {
            return self.push(name, kind);
        }
        let full_name = full_name(name, namespace);
        // Java falls back on a type that has no namespace.
        match self.named.get(name) {
            Some(&id) if !self.named.contains_key(&full_name) => id,
            _ => self.place_of(full_name),
        }
    }

    fn schema(&mut self, raw: &[u8], namespace: &str) -> Result<TypeId, String> {
        if let Some(name) = text_of(raw) {
            return Ok(self.by_name(&name, namespace));
        }
        if let Some(listed) = json::elements(raw) {
            let mut union = Union::default();
            for branch in listed {
                let branch = self.schema(branch, namespace)?;
                if matches!(self.types[branch].kind, Kind::Union(_)) {
                    return Err("a union has a union as a branch".into());
                }
                union.branches.push(branch);
            }
            return Ok(self.push("union", Kind::Union(union)));
        }
        let object = Object::parse(raw).ok_or_else(|| format!("{} is no type", quote(raw)))?;
        let stated = required(&object, "type")?;
        let Some(name) = text_of(stated) else {
            return self.schema(stated, namespace);
        };
        let kind = match (name.as_str(), primitive(&name)) {
            (_, Some(kind)) => with_logical_type(kind, &object),
            ("array", _) => Kind::Array(self.schema(required(&object, "items")?, namespace)?),
            ("map", _) => Kind::Map(self.schema(required(&object, "values")?, namespace)?),
            ("record" | "error" | "enum" | "fixed", _) => {
                return self.define(&name, &object, namespace);
            }
            _ => return Ok(self.by_name(&name, namespace)),
        };
        Ok(self.push(&name, kind))
    }

    fn define(&mut self, sort: &str, object: &Object, enclosing: &str) -> Result<TypeId, String> {
        let stated = object.get("namespace").and_then(text_of);
        let name = full_name(&name_of(object)?, stated.as_deref().unwrap_or(enclosing));
        let namespace = name.rsplit_once('.').map_or("", |(namespace, _)| namespace);
        let id = self.place_of(name.clone());
        self.undefined.remove(&name);
        self.types[id].kind = match sort {
            "fixed" => {
                let size = number(object, "size").ok_or("a `fixed` lacks its `size`")?;
                with_logical_type(Kind::Bytes(Some(size)), object)
            }
            "enum" => {
                let symbols: Option<_> = list(object, "symbols")?.map(text_of).collect();
                Kind::Enum(Names::new(symbols.ok_or("a symbol is no string")?)?)
            }
            _ => Kind::Record(self.record(object, namespace)?),
        };
        Ok(id)
    }

    fn record(&mut self, object: &Object, namespace: &str) -> Result<Record, String> {
        let mut names = Vec::new();
        let mut fields = Vec::new();
        for raw in list(object, "fields")? {
            let field = Object::parse(raw).ok_or("a field is no object")?;
            names.push(name_of(&field)?);
            fields.push(Field {
                type_id: self.schema(required(&field, "type")?, namespace)?,
                default: field.raw(b"default").map(<[u8]>::to_vec),
            });
        }
        Ok(Record {
            names: Names::new(names)?,
            fields,
        })
    }
}
