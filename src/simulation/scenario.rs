//! What a seed's run is about: the kind of topic, and the kind of trouble.
//!
//! A run has only some of the faults. With all of them at once, few moves would get as far as their rarest steps.

use std::time::Duration;

pub const TOPIC: &str = "orders";
pub const OVERFLOW_TOPIC: &str = "keyway.overflow.orders";
pub const FLEET_TOPIC: &str = "keyway.fleet";
pub const REPLICAS: usize = 3;
pub const KEYS: usize = 12;
pub const FIRST_PARTITIONS: u32 = 4;
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// So many seeds in a row have every kind of topic with every kind of trouble.
const COMBINATIONS: u64 = (KINDS.len() * (TROUBLES.len() + TROUBLES_WITH_OVERFLOW.len())) as u64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Plain,
    ExactlyOnce,
    /// `order_by` a counter, with `exactly_once`.
    Counted,
    /// `order_by` a time, so that every event waits.
    Timed,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trouble {
    /// Only edits. No request may then be refused.
    None,
    /// A group stops reading one partition. A move must not wait for it unless a key leaves it.
    StuckPartition,
    /// Replicas are killed, stopped, frozen and cut off.
    Replicas,
    /// Forwards are delayed, answers are lost, and brokers go down.
    Network,
    /// The topic and the fleet topic are deleted and made again, and files do not fit.
    Recreation,
    /// The file has no `moves`, or gets them while a replica is away.
    NoMoves,
    /// The topic balances itself and grows, while replicas are killed.
    Balancing,
    All,
}

const KINDS: [Kind; 4] = [Kind::Plain, Kind::ExactlyOnce, Kind::Counted, Kind::Timed];
const TROUBLES: [Trouble; 8] = [
    Trouble::None,
    Trouble::StuckPartition,
    Trouble::Replicas,
    Trouble::Network,
    Trouble::Recreation,
    Trouble::NoMoves,
    Trouble::All,
    Trouble::Balancing,
];

const TROUBLES_WITH_OVERFLOW: [Trouble; 3] = [Trouble::None, Trouble::Replicas, Trouble::Network];

#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    pub kind: Kind,
    pub trouble: Trouble,
    /// Whether the file has `overflow` and `pace`, the groups lag, and callers flood now and then.
    pub has_overflow: bool,
    pub lease: Duration,
    pub wait: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Routing {
    Hash(u32),
    Balanced(u32),
    /// One key on a partition of its own choosing, and the others hashed over the first partitions.
    Isolated {
        key: usize,
        partition: u32,
    },
}

/// What an operator has written for one replica.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct File {
    pub routing: Routing,
    pub has_moves: bool,
    pub is_paused: bool,
}

/// A run with overflow takes ten times as long, so of those there is only one for each kind of topic.
pub fn usual_seeds() -> Vec<u64> {
    let (kinds, troubles) = (KINDS.len(), TROUBLES.len());
    let with_overflow = (0..kinds)
        .map(|kind| (troubles + (kind + 1) % TROUBLES_WITH_OVERFLOW.len()) * kinds + kind);
    (0..troubles * kinds)
        .chain(with_overflow)
        .map(|seed| seed as u64)
        .collect()
}

pub fn key_name(key: usize) -> String {
    format!("key-{key}")
}

impl Routing {
    pub fn needed_partitions(self) -> u32 {
        match self {
            Self::Hash(count) | Self::Balanced(count) => count,
            Self::Isolated { partition, .. } => FIRST_PARTITIONS.max(partition + 1),
        }
    }
}

impl Scenario {
    pub fn of(seed: u64) -> Self {
        let kind = KINDS[seed as usize % KINDS.len()];
        let index = (seed % COMBINATIONS) as usize / KINDS.len();
        let has_overflow = index >= TROUBLES.len();
        let trouble = if has_overflow {
            TROUBLES_WITH_OVERFLOW[index - TROUBLES.len()]
        } else {
            TROUBLES[index]
        };
        let is_calm = matches!(trouble, Trouble::None | Trouble::StuckPartition);
        Self {
            kind,
            trouble,
            has_overflow,
            lease: Duration::from_secs(if is_calm { 10 } else { fastrand::u64(1..=3) }),
            wait: Duration::from_millis(if is_calm { 3000 } else { 400 }),
        }
    }

    pub fn has_words(&self, words: &str) -> bool {
        let moves = if self.has_overflow {
            "Overflow"
        } else {
            "Holds"
        };
        let own = [
            format!("{:?}", self.kind),
            format!("{:?}", self.trouble),
            moves.into(),
        ];
        words
            .split_whitespace()
            .all(|word| own.iter().any(|own| own == word))
    }

    /// Whether every request must succeed. Under `order_by`, a hold that runs out leaves too little time for the wait.
    pub fn refuses_nobody(&self) -> bool {
        self.trouble == Trouble::None
            || (self.trouble == Trouble::StuckPartition && self.kind != Kind::Timed)
    }

    pub fn has_owners(&self) -> bool {
        self.kind != Kind::Plain
    }

    pub fn has_ids(&self) -> bool {
        matches!(self.kind, Kind::ExactlyOnce | Kind::Counted)
    }

    pub fn text(&self, replica: usize, file: File) -> String {
        let wait = self.wait.as_millis();
        let mut settings = vec![format!(
            "partitions: {}, key: '{{/k}}'",
            file.routing.needed_partitions()
        )];
        if let Routing::Isolated { key, partition } = file.routing {
            settings.push(format!(
                "routing: {{policy: rules, rules: [{{when: {{key: {{equals: {}}}}}, partition: {partition}}}], otherwise: {{partitions: [0, 1, 2, 3]}}}}",
                key_name(key)
            ));
        }
        settings.extend(
            matches!(file.routing, Routing::Balanced(_))
                .then(|| "routing: {policy: balanced}".into()),
        );
        settings.extend(
            self.has_ids()
                .then(|| "delivery: exactly_once, id: '{/n}'".into()),
        );
        match self.kind {
            Kind::Plain | Kind::ExactlyOnce => {}
            Kind::Counted => settings.push(format!(
                "order_by: {{field: /n, contiguous: true, wait: {wait}ms, unknown_key: reject}}"
            )),
            Kind::Timed => settings.push(format!(
                "order_by: {{field: /n, wait: {wait}ms, unknown_key: accept}}"
            )),
        }
        settings.extend(file.has_moves.then(|| "moves: {hold: 4s}".into()));
        let rate = match self.kind {
            Kind::Plain | Kind::ExactlyOnce => 6,
            Kind::Counted => 3,
            Kind::Timed => 1,
        };
        settings.extend(
            self.has_overflow
                .then(|| format!("overflow: {{max_delay: 25s}}, pace: {{rate: {rate}}}")),
        );
        settings.extend(file.is_paused.then(|| "paused: true".into()));
        format!(
            "kafka: {{brokers: ['broker:0', 'broker:1', 'broker:2']}}\n\
             fleet: {{topic: {FLEET_TOPIC}, lease: {}s}}\n\
             peers: {{listen: '127.0.0.1:{}', secret: sixteen-characters}}\n\
             request_timeout: {}s\n\
             topics: {{{TOPIC}: {{{}}}}}",
            self.lease.as_secs(),
            replica + 1,
            REQUEST_TIMEOUT.as_secs(),
            settings.join(", ")
        )
    }
}
