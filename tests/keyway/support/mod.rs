//! What the tests share. They run the real binary, and read topics back with a plain consumer.

pub mod cluster;
pub mod gateway;
pub mod pki;
pub mod protocol;
pub mod proxy;
pub mod signing;
pub mod verify;

use std::{
    path::Path,
    process::Command,
    sync::atomic::{AtomicU16, Ordering::Relaxed},
    time::{Duration, Instant},
};

/// `KEYWAY_BINARY` puts another build under test, such as a release's.
pub fn binary() -> Command {
    Command::new(std::env::var_os("KEYWAY_BINARY").unwrap_or(env!("CARGO_BIN_EXE_keyway").into()))
}

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

pub struct Ran {
    pub code: i32,
    pub out: String,
    pub err: String,
}

pub fn run(command: &mut Command) -> Ran {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Ran {
        code: output.status.code().unwrap_or(-1),
        out: text(&output.stdout),
        err: text(&output.stderr),
    }
}

#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let ran = run(command);
    assert_eq!(ran.code, 0, "{command:?}: {}{}", ran.out, ran.err);
    ran.out
}

/// Runs `keyway` in a fresh folder that holds `files`.
pub fn keyway(arguments: &str, files: &[(&str, &str)]) -> Ran {
    let folder = tempfile::tempdir().unwrap();
    for (name, content) in files.iter() {
        std::fs::write(folder.path().join(name), content).unwrap();
    }
    run(binary().args(arguments.split(' ')).current_dir(&folder))
}

pub fn signal(process: &std::process::Child, name: &str) {
    succeed(Command::new("sh").args(["-c", &format!("kill -{name} {}", process.id())]));
}

/// Below the range that outgoing connections use, so that a stopped gateway can have its port again.
pub fn free_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let start = 21_000 + (std::process::id() % 10) as u16 * 1000;
    let mut ports = (0..1000).map(|_| start + NEXT.fetch_add(1, Relaxed) % 1000);
    ports
        .find(|&port| std::net::TcpListener::bind(("127.0.0.1", port)).is_ok())
        .expect("a free port")
}

/// Waits for a condition, generously: the bound only keeps a broken test from hanging.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let started = Instant::now();
    while !holds().await {
        assert!(
            started.elapsed() < Duration::from_secs(90),
            "gave up waiting until {what}"
        );
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

pub async fn pause(seconds: f64) {
    tokio::time::sleep(Duration::from_secs_f64(seconds)).await;
}

#[track_caller]
pub fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}

/// Answers every HTTP request on a loopback port with the JSON that `answer` makes of its `Authorization`.
pub fn json_server(
    answer: impl Fn(&str) -> (u16, serde_json::Value) + Clone + Send + Sync + 'static,
) -> String {
    let routes =
        axum::Router::new().fallback(async move |headers: http::HeaderMap, _: bytes::Bytes| {
            let (status, body) = answer(
                headers
                    .get("authorization")
                    .map_or("", |value| value.to_str().unwrap()),
            );
            (
                http::StatusCode::from_u16(status).unwrap(),
                axum::Json(body),
            )
        });
    serve(routes)
}

/// Passes every GET on to `target`, and calls `on_request` for each.
pub fn forwarding_server<R>(
    target: String,
    on_request: impl Fn() -> R + Clone + Send + Sync + 'static,
) -> String {
    serve(axum::Router::new().fallback(async move |uri: http::Uri| {
        on_request();
        let reply = gateway::Reply::of(
            gateway::client()
                .build()
                .unwrap()
                .get(format!("{target}{uri}")),
        )
        .await;
        (
            http::StatusCode::from_u16(reply.status).unwrap(),
            reply.text,
        )
    }))
}

fn serve(routes: axum::Router) -> String {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    listener.set_nonblocking(true).unwrap();
    // A thread of its own, since tests block while the gateway calls.
    std::thread::spawn(|| {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap();
        runtime.block_on(async {
            axum::serve(tokio::net::TcpListener::from_std(listener).unwrap(), routes).await
        })
    });
    url
}
