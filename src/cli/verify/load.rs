//! How much a run sends, and in what shape.

#[derive(clap::Args)]
pub struct Load {
    /// Stop after this many events
    #[arg(long, default_value_t = 100_000)]
    pub events: u64,
    /// Stop after this long at the latest; Ctrl-C also stops, and what was sent is judged
    #[arg(long, default_value = "10m")]
    pub duration: humantime::Duration,
    /// Concurrent senders
    #[arg(long, default_value_t = 16, value_parser = clap::value_parser!(u32).range(1..=4096))]
    pub senders: u32,
    /// Keys for each sender
    #[arg(long, default_value_t = 32, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    pub keys: u32,
    /// The most events in a request
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    pub batch: u32,
    /// The most events a second, over all senders
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    pub rate: Option<u32>,
    /// Have the first sender send 60% of --rate under this one key
    #[arg(long, value_name = "KEY", requires = "rate")]
    pub hot_key: Option<String>,
    /// The size of an event
    #[arg(long, default_value_t = 200)]
    pub event_bytes: usize,
    /// The size of about one event in a thousand
    #[arg(long)]
    pub large_bytes: Option<usize>,
    /// The percentage of requests whose sender hangs up without waiting for the answer
    #[arg(long, default_value_t = 0, value_parser = clap::value_parser!(u8).range(0..=100))]
    pub hang_up: u8,
    /// Send each request one to three times, and until it is written; always on where the topic is exactly_once
    #[arg(long)]
    pub resend: bool,
    /// An answer that takes longer is late: the gateways' request_timeout, and some slack
    #[arg(long, default_value = "12s")]
    pub deadline: humantime::Duration,
    /// Date every event this far in the past, as a backfill would
    #[arg(long, value_name = "DURATION")]
    pub backdate: Option<humantime::Duration>,
    /// Seeds the choice of keys, sizes and gateways
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
}
