//! Compiles a Protobuf schema with its imports, which are its references and what Confluent's registry has built in.

use std::collections::HashMap;

use prost_reflect::{FileDescriptor, prost::Message, prost_types::FileDescriptorProto};
use protox::file::{File, FileResolver, GoogleFileResolver};

use crate::{config::RegisteredSchema, schema::MAX_DEPTH, text};

const ROOT_FILE: &str = "schema.proto";

const CONFLUENT_META: &str = r#"package confluent; import "google/protobuf/descriptor.proto";
    message Meta { string doc = 1; map<string, string> params = 2; repeated string tags = 3; }
    extend google.protobuf.FileOptions { Meta file_meta = 1088; }
    extend google.protobuf.MessageOptions { Meta message_meta = 1088; }
    extend google.protobuf.FieldOptions { Meta field_meta = 1088; }
    extend google.protobuf.EnumOptions { Meta enum_meta = 1088; }
    extend google.protobuf.EnumValueOptions { Meta enum_value_meta = 1088; }"#;
const CONFLUENT_DECIMAL: &str = "package confluent.type; message Decimal { bytes value = 1; uint32 precision = 2; int32 scale = 3; }";

/// The wire formats of `google/type`, by the name of each file.
const GOOGLE_TYPES: [(&str, &str); 16] = [
    ("calendar_period", "enum CalendarPeriod { CALENDAR_PERIOD_UNSPECIFIED = 0; DAY = 1; WEEK = 2; FORTNIGHT = 3; MONTH = 4; QUARTER = 5; HALF = 6; YEAR = 7; }"),
    ("color", r#"import "google/protobuf/wrappers.proto"; message Color { float red = 1; float green = 2; float blue = 3; google.protobuf.FloatValue alpha = 4; }"#),
    ("date", "message Date { int32 year = 1; int32 month = 2; int32 day = 3; }"),
    ("datetime", r#"import "google/protobuf/duration.proto"; message TimeZone { string id = 1; string version = 2; }
        message DateTime { int32 year = 1; int32 month = 2; int32 day = 3; int32 hours = 4; int32 minutes = 5; int32 seconds = 6;
        int32 nanos = 7; oneof time_offset { google.protobuf.Duration utc_offset = 8; TimeZone time_zone = 9; } }"#),
    ("dayofweek", "enum DayOfWeek { DAY_OF_WEEK_UNSPECIFIED = 0; MONDAY = 1; TUESDAY = 2; WEDNESDAY = 3; THURSDAY = 4; FRIDAY = 5;
        SATURDAY = 6; SUNDAY = 7; }"),
    ("decimal", "message Decimal { string value = 1; }"),
    ("expr", "message Expr { string expression = 1; string title = 2; string description = 3; string location = 4; }"),
    ("fraction", "message Fraction { int64 numerator = 1; int64 denominator = 2; }"),
    ("interval", r#"import "google/protobuf/timestamp.proto";
        message Interval { google.protobuf.Timestamp start_time = 1; google.protobuf.Timestamp end_time = 2; }"#),
    ("latlng", "message LatLng { double latitude = 1; double longitude = 2; }"),
    ("money", "message Money { string currency_code = 1; int64 units = 2; int32 nanos = 3; }"),
    ("month", "enum Month { MONTH_UNSPECIFIED = 0; JANUARY = 1; FEBRUARY = 2; MARCH = 3; APRIL = 4; MAY = 5; JUNE = 6; JULY = 7;
        AUGUST = 8; SEPTEMBER = 9; OCTOBER = 10; NOVEMBER = 11; DECEMBER = 12; }"),
    ("phone_number", "message PhoneNumber { message ShortCode { string region_code = 1; string number = 2; }
        oneof kind { string e164_number = 1; ShortCode short_code = 2; } string extension = 3; }"),
    ("postal_address", "message PostalAddress { int32 revision = 1; string region_code = 2; string language_code = 3; string postal_code = 4;
        string sorting_code = 5; string administrative_area = 6; string locality = 7; string sublocality = 8;
        repeated string address_lines = 9; repeated string recipients = 10; string organization = 11; }"),
    ("quaternion", "message Quaternion { double x = 1; double y = 2; double z = 3; double w = 4; }"),
    ("timeofday", "message TimeOfDay { int32 hours = 1; int32 minutes = 2; int32 seconds = 3; int32 nanos = 4; }"),
];

/// The only place where an import is looked up, so that no schema can make the gateway read a file.
struct Files(HashMap<String, String>);

impl FileResolver for Files {
    fn open_file(&self, name: &str) -> Result<File, protox::Error> {
        let Some(text) = self.0.get(name).cloned().or_else(|| built_in(name)) else {
            return GoogleFileResolver::new().open_file(name);
        };
        // Confluent's Python, Go and .NET serializers register a descriptor in base64.
        let descriptor = text::base64(text.trim().as_bytes())
            .and_then(|bytes| FileDescriptorProto::decode(&*bytes).ok());
        match descriptor {
            Some(mut descriptor) => {
                descriptor.name = Some(name.to_owned());
                Ok(File::from_file_descriptor_proto(descriptor))
            }
            None => File::from_source(name, &text),
        }
    }
}

fn built_in(name: &str) -> Option<String> {
    let body = match name {
        "confluent/meta.proto" => CONFLUENT_META.to_owned(),
        "confluent/type/decimal.proto" => CONFLUENT_DECIMAL.to_owned(),
        _ => {
            let stem = name.strip_prefix("google/type/")?.strip_suffix(".proto")?;
            let (_, body) = GOOGLE_TYPES.iter().find(|(known, _)| *known == stem)?;
            format!("package google.type; {body}")
        }
    };
    Some(format!("syntax = 'proto3'; {body}"))
}

pub fn compile(schema: &RegisteredSchema) -> Result<FileDescriptor, String> {
    let mut files = HashMap::from_iter(schema.references.iter().cloned());
    files.insert(ROOT_FILE.into(), schema.text.clone());
    if files.values().any(|text| nesting(text) > MAX_DEPTH) {
        return Err(format!(
            "it is nested deeper than the limit of {MAX_DEPTH} for schemas"
        ));
    }
    let mut compiler = protox::Compiler::with_file_resolver(Files(files));
    let compiled = compiler
        .open_file(ROOT_FILE)
        .map_err(|error| error.to_string())?;
    let file = compiled.descriptor_pool().get_file_by_name(ROOT_FILE);
    file.ok_or_else(|| "it has no file".into())
}

/// How deep a `.proto` file's brackets go. Its parser recurses on them, and has no limit of its own.
fn nesting(text: &str) -> usize {
    let mut rest = text.as_bytes();
    let mut depth: usize = 0;
    let mut deepest = 0;
    let after = |text: &'_ [u8], end: &[u8]| {
        memchr::memmem::find(text, end).map_or(text.len(), |at| at + end.len())
    };
    while let [first, tail @ ..] = rest {
        rest = match (first, tail) {
            (b'/', [b'/', comment @ ..]) => &comment[after(comment, b"\n")..],
            (b'/', [b'*', comment @ ..]) => &comment[after(comment, b"*/")..],
            (b'"' | b'\'', _) => {
                let mut is_escaped = false;
                let is_end = |byte: &u8| {
                    let is_end = byte == &b'\n' || (byte == first && !is_escaped);
                    is_escaped = *byte == b'\\' && !is_escaped;
                    is_end
                };
                &tail[tail.iter().position(is_end).map_or(tail.len(), |at| at + 1)..]
            }
            _ => tail,
        };
        match first {
            b'{' | b'[' | b'<' => depth += 1,
            b'}' | b']' | b'>' => depth = depth.saturating_sub(1),
            _ => {}
        }
        deepest = deepest.max(depth);
    }
    deepest
}
