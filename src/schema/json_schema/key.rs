//! The one form of a key under a JSON Schema. Any other spacing or order would hash to another partition.
//!
//! It is what Confluent's serializer writes for a class with the schema's properties: compact, and in their order.

use serde_json::Value;

use crate::{
    json::{self, Decimal, Object, jackson},
    model::quote,
};

/// `raw` is valid under `schema`, which lies in `root`. Members that the schema does not list come last, sorted.
pub fn write(raw: &[u8], schema: &Value, root: &Value, out: &mut Vec<u8>) -> Result<(), String> {
    let target = schema["$ref"]
        .as_str()
        .and_then(|target| root.pointer(target.strip_prefix('#')?));
    let schema = target.unwrap_or(schema);
    if let Some(Object(mut members)) = Object::parse(raw) {
        let listed = schema["properties"].as_object();
        let place = |name: &[u8]| listed?.keys().position(|known| known.as_bytes() == name);
        members.sort_by_cached_key(|(name, _)| (place(name).unwrap_or(usize::MAX), name.clone()));
        out.push(b'{');
        for (index, (name, value)) in members.iter().enumerate() {
            if index > 0 && members[index - 1].0 == *name {
                return Err(format!("the member {} is named twice", quote(name)));
            }
            out.extend((index > 0).then_some(b','));
            jackson::write_string(out, name);
            out.push(b':');
            write(
                value,
                &schema["properties"][&*String::from_utf8_lossy(name)],
                root,
                out,
            )?;
        }
        out.push(b'}');
    } else if let Some(elements) = json::elements(raw) {
        out.push(b'[');
        for (index, element) in elements.enumerate() {
            out.extend((index > 0).then_some(b','));
            write(element, &schema["items"], root, out)?;
        }
        out.push(b']');
    } else if schema["type"] == "integer"
        && let Some(whole) = Decimal::parse(raw).and_then(|number| number.whole())
    {
        out.extend(whole.to_string().bytes());
    } else {
        jackson::rewrite(raw, out)?;
    }
    Ok(())
}
