//! The commands.

mod check;
mod credentials;
mod dev;
mod find;
mod follow_move;
mod init;
mod plan;
mod redrive;
mod send;
mod top;
mod verify;

use std::{
    io::Write,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::Context;
use clap::{Args, CommandFactory, Parser, Subcommand};

use self::credentials::Credentials;
use crate::{
    config::{self, ConfigErrors},
    kafka::{Client, ClientSettings, TopicReader},
    server::{App, gateway::LoadedConfig, http::openapi},
};

/// Far more than the results of the largest request take.
const MAX_ANSWER_BYTES: usize = 16 << 20;

/// An HTTP gateway for Kafka that keeps each business key's events in order.
#[derive(Parser)]
#[command(
    version,
    after_help = "Exit status: 0 good, 1 a finding or a failure at run time, 2 bad usage or a bad configuration file."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the gateway
    Serve {
        /// The configuration file
        #[arg(long, value_name = "FILE", env = "KEYWAY_CONFIG")]
        config: PathBuf,
    },
    /// Run the gateway on an in-memory broker that keeps nothing
    Dev(dev::Dev),
    /// Report every error in a configuration file, then compare it with the cluster
    Check(check::Check),
    /// Print a starting configuration for a cluster's topics
    Init(init::Init),
    /// Show which keys a routing would move
    Plan(plan::Command),
    /// Show any topic's load, lag and hottest keys, with no file and no gateway
    Top(top::Top),
    /// Follow a live move of keys until it has settled
    Move(follow_move::FollowMove),
    /// Send files of NDJSON through a gateway, in order
    Send(send::Command),
    /// Send a topic's dead letters through it again, in order and once
    Redrive(redrive::Redrive),
    /// Show where a key's events are, and which groups have read them
    Find(find::Find),
    /// Check the promises on a running deployment, by writing to a scratch topic
    Verify(Box<verify::Command>),
    /// Print the API document
    Openapi {
        /// The version of OpenAPI
        #[arg(long, default_value = "3.1")]
        spec: openapi::Version,
    },
    /// Print the JSON Schema of the configuration file, for editors
    Schema,
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
}

/// How a command without a configuration file reaches Kafka.
#[derive(Args)]
struct Cluster {
    /// Bootstrap brokers, as host:port
    #[arg(
        long,
        short,
        value_name = "LIST",
        value_delimiter = ',',
        required = true
    )]
    brokers: Vec<String>,
    /// A librdkafka setting, such as security.protocol=SASL_SSL; the value may be ${ENV} or ${file:PATH}
    #[arg(long = "property", short = 'X', value_name = "NAME=VALUE", value_parser = property)]
    properties: Vec<(String, String)>,
    /// A file with one NAME=VALUE on each line, as kcat takes it
    #[arg(long = "properties", short = 'F', value_name = "FILE", value_parser = properties_file)]
    file: Option<::std::vec::Vec<(String, String)>>,
    /// Log in to Amazon MSK in this region with the usual AWS credentials
    #[arg(long, value_name = "REGION")]
    aws_iam: Option<String>,
}

fn property(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .ok_or("expected NAME=VALUE")
}

fn properties_file(path: &str) -> Result<Vec<(String, String)>, String> {
    let content = std::fs::read(path).map_err(|error| error.to_string())?;
    let text = crate::text::utf8(&content).map_err(|why| format!("the file {why}"))?;
    let mut properties = Vec::new();
    for (number, line) in (1..)
        .zip(text.lines().map(str::trim))
        .filter(|(_, line)| !line.is_empty() && !line.starts_with('#'))
    {
        // The line itself may be a password.
        let (name, value) = property(line).map_err(|why| format!("line {number}: {why}"))?;
        if !matches!(name.trim(), "bootstrap.servers" | "metadata.broker.list") {
            properties.push((name.trim().to_owned(), value.trim().to_owned()));
        }
    }
    Ok(properties)
}

impl Cluster {
    fn settings(&self) -> Result<ClientSettings, Box<ConfigErrors>> {
        let properties = serde_json::Value::from_iter(
            self.file.iter().flatten().chain(&self.properties).cloned(),
        );
        let mut settings =
            serde_json::json!({"kafka": {"brokers": self.brokers, "properties": properties}});
        if let Some(region) = &self.aws_iam {
            settings["kafka"]["aws_iam"] = serde_json::json!({"region": region});
        }
        let mut errors = ConfigErrors::new(Path::new("arguments"));
        let parsed = config::parse(settings.to_string().as_bytes(), &mut errors);
        let connection =
            parsed.map(|parsed| ClientSettings::build(&parsed.config.kafka, &mut errors));
        connection
            .filter(|_| errors.is_empty())
            .ok_or(Box::new(errors))
    }
}

/// Something wrong with the arguments, or with a file that they name.
#[derive(Debug)]
struct Usage(String);

impl std::fmt::Display for Usage {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

/// Runs the command that the process's arguments name.
pub fn run() -> ExitCode {
    match Cli::parse().command.run() {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            let is_config_error = error.is::<Box<ConfigErrors>>();
            eprintln!("{}{error:#}", if is_config_error { "" } else { "keyway: " });
            ExitCode::from(if is_config_error || error.is::<Usage>() {
                2
            } else {
                1
            })
        }
    }
}

impl Command {
    /// Says whether all is well, as opposed to a finding.
    fn run(self) -> anyhow::Result<bool> {
        match self {
            Self::Serve { config } => App {
                loaded: load(&config)?,
                source: Some((config, Box::new(|_| {}))),
                create_in_memory: None,
            }
            .run(|_, _| {})?,
            Self::Dev(dev) => dev.run()?,
            Self::Check(check) => return block_on(check.run()),
            Self::Init(init) => block_on(init.run())?,
            Self::Plan(plan) => return block_on(plan.run()),
            Self::Top(top) => block_on(top.run())?,
            Self::Move(follow) => return block_on(follow.run()),
            Self::Send(send) => block_on(send.run())?,
            Self::Redrive(redrive) => return block_on(redrive.run()),
            Self::Find(find) => return block_on(find.run()),
            Self::Verify(verify) => return block_on(verify.run()),
            Self::Openapi { spec } => print(openapi::render(spec)),
            Self::Schema => print(format!("{:#}\n", config::schema())),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "keyway", &mut script);
                print(script);
            }
        }
        Ok(true)
    }
}

fn load(path: &Path) -> Result<LoadedConfig, Box<ConfigErrors>> {
    LoadedConfig::load(path, &|_| {})
}

/// For the commands that ask Kafka something and end.
fn block_on<T>(command: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(command)
}

async fn open_topic(settings: &ClientSettings, topic: &str) -> anyhow::Result<TopicReader> {
    TopicReader::open(Client::new(settings)?, topic)
        .await
        .with_context(|| format!("cannot read `{topic}`"))
}

/// A topic's place on a gateway, and `route` below it.
fn topic_url(gateway: &reqwest::Url, topic: &str, route: &[&str]) -> anyhow::Result<reqwest::Url> {
    let mut url = gateway.clone();
    url.path_segments_mut()
        .ok()
        .context("the URL must begin with http:// or https://")?
        .pop_if_empty()
        .extend(["v1", "topics", topic])
        .extend(route);
    Ok(url)
}

/// A reader that leaves early, as `head` does, is no error.
fn print(text: impl AsRef<[u8]>) {
    std::io::stdout().write_all(text.as_ref()).ok();
}

/// A bar on standard error, drawn only where that is a terminal.
fn progress(total: u64, what: &'static str) -> indicatif::ProgressBar {
    let style = indicatif::ProgressStyle::with_template(
        "{msg} {wide_bar} {human_pos}/{human_len}, {eta} left",
    );
    let bar = indicatif::ProgressBar::new(total).with_style(style.expect("the template is valid"));
    bar.with_message(what)
        .with_finish(indicatif::ProgressFinish::AndClear)
}
