//! What is sent. Unless a load says otherwise: 100 JSON events of 200 bytes a request, on 16 connections,
//! over 10,000 keys and 12 partitions.

const KEYED: &str = r#"key: "{/k}""#;
const ONCE: &str = r#"key: "{/k}", delivery: exactly_once, window_memory: 4GiB"#;

const MIN_TURN_SECONDS: f64 = 0.05;
/// On each connection.
const REQUESTS_IN_A_TURN: f64 = 10.0;
const USUAL_EVENTS_A_SECOND: f64 = 400_000.0;

#[derive(Clone)]
pub struct Load {
    pub name: &'static str,
    pub group: &'static str,
    pub events: usize,
    pub connections: usize,
    /// Requests a second on a fixed schedule. A latency then counts from when its request was due.
    pub rate: Option<u32>,
    pub partitions: i32,
    pub topics: usize,
    /// The topic's settings in Keyway.
    pub settings: String,
    /// Whether Keyway gets it on the REST Proxy route.
    pub is_rest_proxy: bool,
    /// The round trip to the brokers.
    pub distance_ms: u64,
    /// Whether both the callers and the brokers use TLS.
    pub is_tls: bool,
    /// Whether it takes turns with the same requests to one plain topic, which shows what its settings cost.
    pub has_twin: bool,
    /// Whether a move stays under way, waiting for a group that never comes, so that each event is placed twice.
    pub is_moving: bool,
    /// Whether it takes turns with producers that link a Kafka client.
    pub has_native: bool,
    /// Whether it takes turns with requests for the gateway's `/healthz`.
    pub has_probes: bool,
    /// A further line of each request's head.
    pub header: String,
    /// How many keys `keys.csv` lists.
    pub lookup: usize,
    bytes: usize,
    keys: usize,
    hot_share: f64,
}

fn rules(count: usize) -> String {
    let rule = |number: usize| {
        format!(
            "{{when: {{key: {{prefix: tenant-{number}-}}}}, partition: {}}}",
            number % 12
        )
    };
    format!(
        "{KEYED}, routing: {{policy: rules, rules: [{}]}}",
        (0..count).map(rule).collect::<Vec<_>>().join(", ")
    )
}

pub fn all() -> Vec<Load> {
    let main = |name| Load {
        name,
        group: "main",
        events: 100,
        connections: 16,
        rate: None,
        partitions: 12,
        topics: 1,
        settings: KEYED.into(),
        is_rest_proxy: false,
        distance_ms: 0,
        is_tls: false,
        has_twin: false,
        is_moving: false,
        has_native: false,
        has_probes: false,
        header: String::new(),
        lookup: 0,
        bytes: 200,
        keys: 10_000,
        hot_share: 0.0,
    };
    let scale = |name| Load {
        group: "scale",
        ..main(name)
    };
    let feature = |name| Load {
        group: "features",
        has_twin: true,
        ..main(name)
    };
    let native = |name| Load {
        group: "native",
        has_native: true,
        ..main(name)
    };
    let canal = || "format: canal".to_owned();
    let lookup = || format!("{KEYED}, routing: {{policy: rules, rules: [{{lookup: keys.csv}}]}}");
    let mut loads = vec![
        Load {
            events: 1,
            connections: 1,
            ..main("lone")
        },
        Load {
            events: 1,
            connections: 64,
            ..main("singles")
        },
        Load {
            connections: 1,
            ..main("lone-batch")
        },
        main("batches"),
        Load {
            events: 1,
            connections: 64,
            rate: Some(500),
            ..main("fixed-rate")
        },
        Load {
            hot_share: 0.6,
            ..main("hot-key")
        },
        Load {
            events: 10,
            bytes: 10_000,
            ..main("large")
        },
        Load {
            settings: rules(10),
            ..main("rules")
        },
        Load {
            settings: canal(),
            ..main("canal")
        },
        Load {
            settings: format!("{KEYED}, key_encoding: text"),
            is_rest_proxy: true,
            ..main("rest-proxy")
        },
        native("native-batches"),
        Load {
            events: 1,
            connections: 64,
            ..native("native-singles")
        },
        Load {
            events: 1,
            connections: 64,
            has_native: false,
            has_probes: true,
            ..native("probes")
        },
        Load {
            connections: 160,
            ..scale("connections-x10")
        },
        Load {
            connections: 160,
            settings: ONCE.into(),
            ..feature("exactly-once")
        },
        // A plain topic whose records carry a header as long as `keyway-once`, which shows what those bytes alone cost.
        Load {
            connections: 160,
            settings: format!("{KEYED}, copy_headers: [x-reference]"),
            header: format!("x-reference: {}\r\n", "r".repeat(60)),
            ..feature("record-header")
        },
        Load {
            events: 1,
            connections: 1,
            settings: ONCE.into(),
            ..feature("exactly-once-lone")
        },
        Load {
            is_tls: true,
            ..feature("tls")
        },
        Load {
            settings: format!("{KEYED}, moves: {{groups: []}}"),
            ..feature("moves")
        },
        Load {
            settings: format!("{KEYED}, moves: {{groups: []}}, pace: {{rate: 100000}}"),
            ..feature("pace")
        },
        Load {
            settings: format!("{KEYED}, moves: {{groups: []}}, routing: {{policy: balanced}}"),
            ..feature("balanced")
        },
        Load {
            settings: format!("{KEYED}, moves: {{groups: [absent]}}"),
            is_moving: true,
            ..feature("during-move")
        },
        Load {
            settings: format!("{KEYED}, schema: {{value: {{}}}}"),
            ..feature("avro")
        },
        Load {
            topics: 1000,
            partitions: 1,
            ..feature("topics-1000")
        },
        Load {
            events: 1000,
            ..scale("body-x10")
        },
        Load {
            keys: 100_000,
            ..scale("keys-x10")
        },
        Load {
            settings: rules(100),
            ..scale("rules-x10")
        },
        Load {
            lookup: 10,
            settings: lookup(),
            ..scale("lookup-10")
        },
        Load {
            lookup: 100_000,
            settings: lookup(),
            ..scale("lookup-100000")
        },
        Load {
            events: 1000,
            connections: 2,
            settings: canal(),
            ..scale("canal-1000-rows")
        },
        Load {
            events: 10_000,
            connections: 2,
            settings: canal(),
            ..scale("canal-10000-rows")
        },
        Load {
            partitions: 120,
            ..scale("partitions-x10")
        },
        Load {
            topics: 200,
            partitions: 1,
            ..scale("topics-200")
        },
        Load {
            topics: 200,
            partitions: 1,
            connections: 0,
            ..scale("idle-200")
        },
    ];
    for distance_ms in [2, 20, 200] {
        let distant = |name: &str| Load {
            group: "distance",
            distance_ms,
            ..main(format!("{name}-{distance_ms}ms").leak())
        };
        // Enough connections that a request is never late for want of one.
        let steady = |name| Load {
            connections: 320,
            ..distant(name)
        };
        loads.extend([
            Load {
                events: 1,
                connections: 1,
                ..distant("lone")
            },
            Load {
                events: 1,
                rate: Some(500),
                ..steady("steady")
            },
            Load {
                rate: Some(100),
                ..steady("steady-batches")
            },
            Load {
                connections: 160,
                ..distant("batches")
            },
            Load {
                connections: 320,
                partitions: 1,
                ..distant("one-partition")
            },
            Load {
                events: 1,
                connections: 1,
                partitions: 1,
                settings: ONCE.into(),
                ..distant("exactly-once-lone")
            },
            Load {
                events: 1,
                rate: Some(200),
                partitions: 1,
                settings: ONCE.into(),
                ..steady("exactly-once-steady")
            },
        ]);
    }
    loads
}

impl Load {
    /// Whether other gateways can take it too.
    pub fn is_common(&self) -> bool {
        self.settings == KEYED && !self.has_twin && self.topics == 1
    }

    /// A turn begins and ends with no request open, so it must be long beside the time that a request takes.
    pub fn turn_seconds(&self) -> f64 {
        let open_events = if self.rate.is_some() {
            0
        } else {
            self.connections * self.events
        };
        let request_seconds =
            self.distance_ms as f64 / 1e3 + open_events as f64 / USUAL_EVENTS_A_SECOND;
        (REQUESTS_IN_A_TURN * request_seconds).max(MIN_TURN_SECONDS)
    }

    pub fn turns_in(&self, seconds: f64) -> usize {
        (seconds / self.turn_seconds()).max(1.0) as usize
    }

    pub fn plain_twin(&self) -> Self {
        Self {
            settings: KEYED.into(),
            is_tls: false,
            is_moving: false,
            topics: 1,
            partitions: 12,
            ..self.clone()
        }
    }

    pub fn is_exactly_once(&self) -> bool {
        self.settings == ONCE
    }

    /// A load that needs another shape of topic than `bench`, or another routing, has its own.
    pub fn topic_names(&self) -> Vec<String> {
        let has_other_routing = ["routing", "format", "key_encoding"]
            .iter()
            .any(|setting| self.settings.contains(setting));
        if self.topics == 1
            && self.partitions == 12
            && !self.is_exactly_once()
            && !has_other_routing
            && !self.is_moving
        {
            return vec!["bench".into()];
        }
        (0..self.topics)
            .map(|number| format!("bench-{}-{number}", self.partitions))
            .collect()
    }

    pub fn body(&self, is_rest_proxy: bool, rng: &mut fastrand::Rng) -> String {
        let event = |_| {
            let key = format!(
                "order-{}",
                if rng.f64() < self.hot_share {
                    0
                } else {
                    rng.usize(..self.keys)
                }
            );
            let head = format!(
                r#"{{"k":"{key}","amount":{},"state":"paid","note":""#,
                rng.u32(..100_000)
            );
            let note: String = (head.len() + 2..self.bytes)
                .map(|_| rng.alphanumeric())
                .collect();
            if is_rest_proxy {
                format!(r#"{{"key":"{key}","value":{head}{note}"}}}}"#)
            } else {
                format!(r#"{head}{note}"}}"#)
            }
        };
        let events: Vec<_> = (0..self.events).map(event).collect();
        match (is_rest_proxy, self.settings.contains("canal")) {
            (true, _) => format!(r#"{{"records":[{}]}}"#, events.join(",")),
            (_, true) => format!(
                r#"{{"database":"shop","table":"orders","type":"INSERT","pkNames":["k"],"old":null,"data":[{}]}}"#,
                events.join(",")
            ),
            _ => events.join("\n"),
        }
    }
}
