//! Collects keys with their traffic, from a topic's records or from a file.

use hashbrown::HashMap;

use super::KeyLoad;
use crate::{
    json,
    routing::{
        KeyText,
        table::{Row, read_sample},
    },
    write::pipeline::Pipeline,
};

#[derive(Default)]
pub struct Census {
    pub(super) keys: HashMap<Vec<u8>, KeyLoad>,
    pub(super) keyless: u64,
    pub(super) is_from_topic: bool,
}

impl Census {
    /// `weight` is how many of its partition's records this one stands for.
    pub fn add_record(
        &mut self,
        pipeline: &Pipeline,
        partition: u32,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        timestamp: i64,
        weight: u64,
    ) {
        self.is_from_topic = true;
        let place = || {
            value
                .and_then(|value| pipeline.place(None, Some(value)))
                .or_else(|| pipeline.place(Some(as_sent(key?)), value))
        };
        // Some producers, Canal among them, place a record by its content and store no key.
        let Some(key) = key
            .filter(|key| !key.is_empty())
            .map(<[u8]>::to_vec)
            .or_else(|| Some(place()?.0))
        else {
            return self.keyless += weight;
        };
        let bytes = key.len() + value.map_or(0, <[u8]>::len);
        let load = self.load(key);
        load.add(partition, weight);
        load.bytes += weight * bytes as u64;
        load.newest = load.newest.max(Some((timestamp, partition)));
        if load.after.is_none() {
            load.after = place();
        }
    }

    /// Reads one key a line, where a repeat is more traffic, or with `is_table` a CSV of key and count.
    pub fn from_file(
        content: &[u8],
        is_table: bool,
        old: &Pipeline,
        new: &Pipeline,
    ) -> Result<Self, String> {
        let mut census = Self::default();
        read_sample(
            content,
            is_table,
            |Row {
                 key,
                 number: events,
                 ..
             }| {
                let place = |pipeline: &Pipeline| {
                    pipeline.place(Some(KeyText::string(key.as_bytes())), None)
                };
                let Some((_, before)) = place(old) else {
                    return Err(format!(
                        "the key {} alone gives no partition under the old routing; plan against the topic",
                        crate::model::quote(key)
                    ));
                };
                let load = census.load(key.into());
                load.add(before, events);
                load.after = place(new);
                Ok(())
            },
        )?;
        Ok(census)
    }

    fn load(&mut self, key: Vec<u8>) -> &mut KeyLoad {
        self.keys.entry(key).or_insert_with_key(|key| KeyLoad {
            key: key.clone(),
            before: Vec::new(),
            bytes: 0,
            newest: None,
            after: None,
        })
    }
}

impl KeyLoad {
    fn add(&mut self, partition: u32, events: u64) {
        match self
            .before
            .iter_mut()
            .find(|(known, _)| *known == partition)
        {
            Some((_, sum)) => *sum += events,
            None => self.before.push((partition, events)),
        }
    }
}

/// The key that a caller would send for these stored bytes: a REST proxy adds the quotes, not its callers.
fn as_sent(stored: &[u8]) -> KeyText<'_> {
    match std::str::from_utf8(stored).map(|_| json::is_value(stored)) {
        Ok(true) => json::string(stored).map_or(KeyText::literal(stored), KeyText::string),
        Ok(false) if !stored.contains(&0) => KeyText::string(stored),
        Ok(false) | Err(_) => KeyText::bytes(stored),
    }
}
