//! Checks between settings. Routing, formats, callers and Kafka check their own as they are built.

use std::time::Duration;

use super::{
    At, Config, ConfigErrors, Ddl, Delivery, OVERFLOW_PREFIX, Policy, Time, Topic, TopicSchemas,
    Version, is_legal_topic_name, is_pattern,
};

/// Each start of a topic copies the table of those that run.
const MOST_TOPICS: usize = 10_000;

pub fn validate(config: &Config, errors: &mut ConfigErrors) {
    listeners(config, errors);
    limits(config, errors);
    times(config, errors);
    fleet(config, errors);
    if config.topics.is_empty() && !errors.is_incomplete(&At::top("topics")) {
        errors.add(
            &At::top("topics"),
            "list at least one topic; only listed topics are served",
        );
    }
    for (name, topic) in &config.topics {
        topic_name(&name.replace('*', "x"), &At::topic(name), errors);
        pattern(name, topic, config, errors);
        schemas(name, topic, config, errors);
        overflow(name, topic, config, errors);
        if topic.is_entrance() {
            entrance(name, topic, errors);
        } else if topic.replace_illegal_characters {
            errors.add(
                &At::topic(name).to("replace_illegal_characters"),
                "has no effect without `destination`",
            );
        }
        for (setting, side) in topic.side_topics() {
            topic_name(side, &At::topic(name).to(setting), errors);
            if side == name {
                errors.add(&At::topic(name).to(setting), "this must name another topic");
            } else if config.topics.get(side).is_some_and(Topic::is_entrance) {
                errors.add(
                    &At::topic(name).to(setting),
                    "this names an entrance, which is no topic in Kafka",
                );
            }
        }
    }
}

fn pattern(name: &str, topic: &Topic, config: &Config, errors: &mut ConfigErrors) {
    let at = At::topic(name);
    let replicas = topic.create.as_ref().and_then(|create| create.replicas);
    if replicas.is_some_and(|replicas| !(1..=i16::MAX as u32).contains(&replicas)) {
        errors.add(
            &at.to("create").to("replicas"),
            format!("must be between 1 and {}", i16::MAX),
        );
    }
    if !is_pattern(name) {
        for (setting, is_set) in [
            ("max_topics", topic.max_topics.is_some()),
            ("stop_when_idle", topic.stop_when_idle.is_some()),
            ("series_by_topic", topic.series_by_topic),
        ] {
            if is_set {
                errors.add(
                    &at.to(setting),
                    "has no effect unless the name is a pattern, such as `tenant-*`",
                );
            }
        }
        return;
    }
    if let Some(cause) = config.why_unreachable(name) {
        errors.add(&at, format!("this pattern can never match, since {cause}"));
    }
    if !(1..=MOST_TOPICS).contains(&topic.topic_limit()) {
        errors.add(
            &at.to("max_topics"),
            format!("must be between 1 and {MOST_TOPICS}"),
        );
    }
    if topic.idle_limit().0 < Duration::from_secs(1) {
        errors.add(&at.to("stop_when_idle"), "must be at least 1s");
    }
    if topic.needs_owner() && config.kafka.owner_group.is_none() {
        errors.add(&at, "a pattern with `exactly_once` or `order_by` needs `kafka.owner_group`, or each topic would have a consumer group");
    }
}

fn schemas(name: &str, topic: &Topic, config: &Config, errors: &mut ConfigErrors) {
    let at = At::topic(name).to("schema");
    let lacks_registry =
        config.schema_registry.is_none() && !errors.is_incomplete(&At::top("schema_registry"));
    if topic.schema != TopicSchemas::default() && lacks_registry {
        errors.add(
            &at,
            "this needs a registry; add `schema_registry: {url: ...}` to the file",
        );
    }
    let Some(key) = &topic.schema.key else {
        return;
    };
    if key.version == Version::Latest && !errors.is_incomplete(&at.to("key")) {
        errors.add(&at.to("key"), "give `version` a number; a key begins with its schema's id, so a new version would move every key");
    }
    if topic.key_encoding.is_some() {
        errors.add(
            &at.to("key"),
            "`key_encoding` and a key schema both say how a key is stored; keep one",
        );
    }
}

fn overflow(name: &str, topic: &Topic, config: &Config, errors: &mut ConfigErrors) {
    if name.starts_with(OVERFLOW_PREFIX) && !is_pattern(name) {
        errors.add(
            &At::topic(name),
            "this is the name of an overflow topic, which no caller may write to",
        );
    }
    let (Some(settings), Some(overflow)) = (&topic.overflow, topic.overflow_topic(name)) else {
        return;
    };
    let at = At::topic(name).to("overflow");
    topic_name(&overflow.replace('*', "x"), &at.to("topic"), errors);
    let is_taken = |(other, entry): (&String, &Topic)| {
        *other == overflow
            || entry.side_topics().any(|(_, side)| side == overflow)
            || (other != name && entry.overflow_topic(other).as_ref() == Some(&overflow))
    };
    if settings.topic.is_some() && is_pattern(name) {
        errors.add(
            &at.to("topic"),
            "each topic of a pattern needs an overflow topic of its own; leave this out",
        );
    } else if config.topics.iter().any(is_taken)
        || config
            .fleet
            .as_ref()
            .is_some_and(|fleet| fleet.topic == overflow)
    {
        errors.add(
            &at.to("topic"),
            format!("`{overflow}` has another use in this file"),
        );
    }
    if settings.max_delay.0 < Duration::from_secs(1) {
        errors.add(&at.to("max_delay"), "must be at least 1s");
    }
    if topic
        .cdc
        .as_ref()
        .is_some_and(|cdc| cdc.ddl == Some(Ddl::Broadcast))
    {
        errors.add(&at, "a schema change that goes to every partition would overtake the rows that wait; give `cdc.ddl` a topic");
    }
    if topic.pace.is_some() && topic.routing.policy == Policy::RoundRobin {
        errors.add(
            &At::topic(name).to("pace"),
            "this keeps keys in order, which `policy: round_robin` gives up",
        );
    }
}

fn entrance(name: &str, topic: &Topic, errors: &mut ConfigErrors) {
    let at = At::topic(name);
    if is_pattern(name) {
        errors.add(
            &at.to("destination"),
            "an entrance has one name, and cannot be a pattern",
        );
    }
    let routing = &topic.routing;
    for (setting, is_set) in [
        ("partitions", topic.partitions.is_some()),
        (
            "routing",
            routing.policy != Policy::Hash || routing.hash.is_some(),
        ),
        ("allow_partition", topic.allow_partition),
        ("allow_split_keys", topic.allow_split_keys),
        (
            "moves",
            topic.moves.is_some() && topic.overflow.is_none() && routing.policy != Policy::Balanced,
        ),
        ("overflow", topic.overflow.is_some() && topic.pace.is_none()),
        ("pace", topic.pace.is_some()),
        ("delivery", topic.delivery != Delivery::Ordered),
        ("order_by", topic.order_by.is_some()),
        ("caller_header", topic.caller_header),
        ("create", topic.create.is_some()),
        ("schema", topic.schema != TopicSchemas::default()),
    ] {
        if is_set {
            errors.add(
                &at.to(setting),
                "an entrance only decodes and keys; put this in the entry of its destinations",
            );
        }
    }
}

fn fleet(config: &Config, errors: &mut ConfigErrors) {
    let at = At::top("fleet");
    if let Some(fleet) = &config.fleet {
        topic_name(&fleet.topic, &at.to("topic"), errors);
        if config.topic_names().contains(&fleet.topic) || config.topics.contains_key(&fleet.topic) {
            errors.add(
                &at.to("topic"),
                "this topic also takes events; the fleet needs one of its own",
            );
        }
        if !(1..=300).contains(&fleet.lease.0.as_secs()) {
            errors.add(&at.to("lease"), "must be between 1s and 5m");
        }
    }
    for (name, topic) in &config.topics {
        if config.fleet.is_none() && topic.follows_kafka() {
            errors.add(&At::topic(name).to("partitions"), "with `fleet: none`, replicas could follow the topic to different counts; give a number, or remove `fleet: none`");
        }
        let Some(moves) = &topic.moves else {
            continue;
        };
        let moves_at = At::topic(name).to("moves");
        if config.fleet.is_none() {
            errors.add(
                &moves_at,
                "this needs the replicas to agree; remove `fleet: none`",
            );
        }
        at_least_100ms(moves.hold, &moves_at.to("hold"), errors);
        if moves.group_names().any(|group| group.trim().is_empty()) {
            errors.add(&moves_at.to("groups"), "a group's name is empty");
        }
    }
}

fn topic_name(name: &str, at: &At, errors: &mut ConfigErrors) {
    if !is_legal_topic_name(name) {
        errors.add(
            at,
            "a Kafka topic's name is up to 249 of the characters a-z, A-Z, 0-9, `.`, `_` and `-`",
        );
    }
}

fn listeners(config: &Config, errors: &mut ConfigErrors) {
    for (name, address) in [
        ("listen", config.listen),
        ("admin_listen", config.admin_listen),
    ] {
        if !address.ip().is_loopback()
            && config.auth.is_none()
            && !errors.is_incomplete(&At::top("auth"))
        {
            let way_out = "set `auth`, or say `auth: none` to let in anyone who can reach it";
            errors.add(
                &At::top(name),
                format!("{address} is reachable beyond loopback; {way_out}"),
            );
        }
    }
    if config.listen == config.admin_listen && config.listen.port() != 0 {
        errors.add(
            &At::top("admin_listen"),
            "`listen` and `admin_listen` are the same; give one another port",
        );
    }
    for (index, origin) in config.cors_origins.iter().enumerate() {
        let uri = origin.parse::<http::Uri>().ok();
        let parts = uri
            .as_ref()
            .and_then(|uri| Some(format!("{}://{}", uri.scheme()?, uri.authority()?)));
        if parts.as_ref() != Some(origin) {
            errors.add(
                &At::top("cors_origins").to(index),
                "expected an origin without a path, such as `https://shop.example`",
            );
        }
    }
}

fn limits(Config { limits, kafka, .. }: &Config, errors: &mut ConfigErrors) {
    let at = At::top("limits");
    // Spans into a request are 32 bits wide, and the scanner's stack grows with depth.
    for (at, value, most) in [
        (at.to("body"), limits.body.0, 512 << 20),
        (at.to("events"), limits.events, 10_000_000),
        (at.to("depth"), limits.depth, 1024),
        (at.to("key"), limits.key.0, 16 << 20),
        (at.to("connections"), limits.connections, 1_000_000),
        (At::top("kafka").to("producers"), kafka.producers, 64),
    ] {
        if !(1..=most).contains(&value) {
            errors.add(&at, format!("must be between 1 and {most}"));
        }
    }
    if limits.memory.0 / 2 < limits.body.0 {
        let memory = String::from(limits.memory);
        let body = String::from(limits.body);
        let collision =
            format!("`limits.memory` ({memory}) must be at least twice `limits.body` ({body})");
        errors.add(
            &at.to("memory"),
            format!("{collision}; raise the first or lower the second"),
        );
    }
}

fn times(config: &Config, errors: &mut ConfigErrors) {
    for (name, time) in [
        ("request_timeout", config.request_timeout),
        ("abandon_after", config.abandon_after),
        ("header_timeout", config.header_timeout),
        ("body_timeout", config.body_timeout),
        ("idle_timeout", config.idle_timeout),
    ] {
        at_least_100ms(time, &At::top(name), errors);
    }
    at_least_100ms(
        config.kafka.first_produce_timeout,
        &At::top("kafka").to("first_produce_timeout"),
        errors,
    );
}

fn at_least_100ms(time: Time, at: &At, errors: &mut ConfigErrors) {
    if time.0 < Duration::from_millis(100) {
        errors.add(at, "must be at least 100ms");
    }
}
