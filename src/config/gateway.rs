//! Settings of the gateway as a whole.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    path::PathBuf,
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Auth, Fleet, Literal, SchemaRegistry, Secret, Size, Time, Topic};

/// The configuration file of a Keyway gateway.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Config {
    /// The address that takes events. A change needs a restart.
    pub listen: SocketAddr,
    /// The address of the probes, metrics, skew reports and status page. A change needs a restart.
    pub admin_listen: SocketAddr,
    /// The time from a request's headers to its answer, which says what is known by then. If the upload uses it all up, Keyway still waits a tenth of it for Kafka: 1 s by default.
    pub request_timeout: Time,
    /// How long a batch that is still undecided is retried. Until then, an `unknown` event can still be sent.
    pub abandon_after: Time,
    /// How long a caller may take over a request's headers.
    pub header_timeout: Time,
    /// How long a caller may take over a request's body.
    pub body_timeout: Time,
    /// How long a connection may stay unused. Keep it above the idle timeout of a proxy in front.
    pub idle_timeout: Time,
    /// How long the gateway goes on serving after SIGTERM, unready, so that load balancers can notice.
    pub shutdown_delay: Time,
    /// What a request and the gateway may use.
    pub limits: Limits,
    /// What is logged. A change needs a restart.
    pub log: Log,
    /// Who may call. Required beyond loopback, where `none` says that it is not wanted.
    pub auth: Option<Auth>,
    /// TLS on `listen`. Renewed files are picked up without a restart.
    pub tls: Option<Tls>,
    /// TLS on `admin_listen`.
    pub admin_tls: Option<Tls>,
    /// Origins whose pages may call the gateway, such as `https://shop.example`. A browser's write from any other gets 403. A change needs a restart.
    pub cors_origins: Vec<String>,
    /// Senders that pass the CloudEvents webhook handshake, such as `eventgrid.azure.net`, or `*` for any.
    pub webhook_origins: Vec<String>,
    /// The cluster. New settings take over without a restart, once they have worked.
    pub kafka: Kafka,
    /// How replicas reach each other, for topics with `exactly_once` or `order_by`. One replica needs none.
    pub peers: Option<Peers>,
    /// How replicas agree on each topic's routing through Kafka. `none` needs a `fingerprint` on every entry, and allows neither `follow` nor `moves`. A change needs a restart.
    #[serde(deserialize_with = "Fleet::unless_none")]
    #[schemars(schema_with = "Fleet::schema_with_none")]
    pub fleet: Option<Fleet>,
    /// The registry of the topics with `schema`, and of REST Proxy's schema formats.
    pub schema_registry: Option<SchemaRegistry>,
    /// The topics that are served, by their name in Kafka. A name with `*` is a pattern; an exact name wins, and then the first pattern.
    pub topics: BTreeMap<String, Topic>,
    /// The names in `topics` that are patterns, in the file's order.
    #[serde(skip)]
    pub patterns: Vec<String>,
}

impl Config {
    /// The Kafka topics that the gateway writes to from its start, served or not, in order.
    pub fn topic_names(&self) -> Vec<String> {
        let mut names = BTreeSet::new();
        for (name, topic) in &self.topics {
            if !topic.is_entrance() && !topic.starts_on_demand(name) {
                names.insert(name.clone());
            }
        }
        for (_, side) in self.topics.values().flat_map(Topic::side_topics) {
            names.insert(side.to_owned());
        }
        names.into_iter().collect()
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: ([127, 0, 0, 1], 8080).into(),
            admin_listen: ([127, 0, 0, 1], 8081).into(),
            request_timeout: Time::seconds(10),
            abandon_after: Time::seconds(30),
            header_timeout: Time::seconds(10),
            body_timeout: Time::seconds(30),
            idle_timeout: Time::seconds(180),
            shutdown_delay: Time::seconds(5),
            limits: Limits::default(),
            log: Log::default(),
            auth: None,
            tls: None,
            admin_tls: None,
            cors_origins: Vec::new(),
            webhook_origins: Vec::new(),
            kafka: Kafka::default(),
            peers: None,
            fleet: Some(Fleet::implied()),
            schema_registry: None,
            topics: BTreeMap::new(),
            patterns: Vec::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Limits {
    /// The largest body, counted after decompression.
    pub body: Size,
    /// The most events in one request, counted after change messages are split.
    pub events: usize,
    /// The deepest nesting of JSON in a body.
    pub depth: usize,
    /// The largest key.
    pub key: Size,
    /// The budget for all requests, from before a body is read until Kafka reports.
    pub memory: Size,
    /// The most open connections on `listen`. Further ones wait to be accepted.
    pub connections: usize,
}

impl Default for Limits {
    fn default() -> Self {
        let body = Size(16 << 20);
        let key = Size(64 << 10);
        let memory = Size(256 << 20);
        Self {
            body,
            events: 100_000,
            depth: 512,
            key,
            memory,
            connections: 4096,
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Log {
    /// The form of the lines on standard error.
    pub format: LogFormat,
    /// `info` has a line for each failed request, and `debug` for every request.
    pub level: LogLevel,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum LogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
}

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    /// A PEM file with the certificate and its chain.
    pub cert: PathBuf,
    /// A PEM file with the private key.
    pub key: PathBuf,
    /// A PEM file of authorities. With it, every caller must present a certificate from one of them.
    pub client_ca: Option<PathBuf>,
}

#[derive(Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Kafka {
    /// Bootstrap brokers, as `host:port`. Required, except by `keyway dev`.
    pub brokers: Vec<String>,
    /// How each record batch is compressed.
    pub compression: Compression,
    /// The most connections that write to one broker. More than one is used only while a Produce request is slow or full, or the broker is a millisecond or more away. A change needs a restart.
    pub producers: usize,
    /// How long a broker may wait for its followers on a batch's first attempt, at least. Each retry doubles it, up to `request.timeout.ms`.
    pub first_produce_timeout: Time,
    /// One consumer group for all topics with `exactly_once` or `order_by`, in place of `keyway.TOPIC` for each. A change needs a restart.
    pub owner_group: Option<String>,
    /// Logs in to Amazon MSK with the credentials that the usual AWS chain finds.
    pub aws_iam: Option<AwsIam>,
    /// librdkafka settings, such as those for TLS and SASL. Any that would break a promise is refused.
    pub properties: BTreeMap<String, Literal>,
}

#[derive(Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AwsIam {
    /// The cluster's region, such as `eu-west-1`.
    pub region: String,
}

impl Default for Kafka {
    fn default() -> Self {
        Self {
            brokers: Vec::new(),
            compression: Compression::None,
            producers: 12,
            first_produce_timeout: Time::seconds(1),
            owner_group: None,
            aws_iam: None,
            properties: BTreeMap::new(),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Compression {
    None,
    Gzip,
    Snappy,
    Lz4,
    Zstd,
}

#[derive(Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Peers {
    /// The address that takes forwarded events. A change under `peers` needs a restart.
    pub listen: SocketAddr,
    /// The `host:port` at which other replicas reach `listen`; that address itself when unset.
    pub advertise: Option<String>,
    /// At least 16 characters, the same on every replica. It authenticates and encrypts what is forwarded.
    pub secret: Secret,
}
