//! TLS on the listeners.

use std::{fs, path::Path, process::Command};

use reqwest::{Certificate, Identity, Version};

use crate::support::{
    assert_contains, binary,
    gateway::{self, Gateway},
    pki::certificate,
    run, succeed,
};

#[tokio::test]
async fn client_certificates_are_required_and_a_renewed_certificate_is_picked_up() {
    let gateway = Gateway::new(
        None,
        "tls: {cert: server.pem, key: server.key, client_ca: caller.pem}\ntopics: {t: {partitions: 1}}",
    );
    let [first, ..] =
        ["server", "caller", "stranger"].map(|name| certificate(gateway.folder.path(), name));
    let gateway = gateway.started().await;
    let post = async |trusted: &[u8], caller: &str| {
        let [pem, key] = ["pem", "key"]
            .map(|suffix| fs::read(gateway.path(&format!("{caller}.{suffix}"))).unwrap());
        let client = gateway::tls_client()
            .tls_certs_only([Certificate::from_pem(trusted).unwrap()])
            .identity(Identity::from_pkcs8_pem(&pem, &key).unwrap());
        let request = client.build().unwrap().post(
            gateway
                .url("/v1/topics/t/events?key=k")
                .replace("http", "https"),
        );
        request
            .body("x")
            .send()
            .await
            .ok()
            .map(|response| (response.status().as_u16(), response.version()))
    };
    assert_eq!(
        [post(&first, "caller").await, post(&first, "stranger").await],
        [Some((200, Version::HTTP_2)), None]
    );

    let mut renewed = Vec::new();
    gateway
        .reloads("success", || {
            renewed = certificate(gateway.folder.path(), "server")
        })
        .await;
    assert_eq!(
        [post(&renewed, "caller").await, post(&first, "caller").await],
        [Some((200, Version::HTTP_2)), None]
    );
}

fn openssl(folder: &Path, arguments: &str) {
    succeed(
        Command::new("openssl")
            .args(arguments.split_whitespace())
            .current_dir(folder),
    );
}

#[tokio::test]
async fn a_large_request_and_its_large_answer_arrive_whole() {
    const EVENTS: usize = 50_000;
    let gateway = Gateway::new(
        None,
        "tls: {cert: server.pem, key: server.key}\ntopics: {t: {partitions: 1}}",
    );
    let trusted = certificate(gateway.folder.path(), "server");
    let gateway = gateway.started().await;
    let url = gateway
        .url("/v1/topics/t/events?key=k&dry_run=true")
        .replace("http", "https");
    for (client, version) in [
        (gateway::tls_client(), Version::HTTP_2),
        (gateway::tls_client().http1_only(), Version::HTTP_11),
    ] {
        let client = client
            .tls_certs_only([Certificate::from_pem(&trusted).unwrap()])
            .build()
            .unwrap();
        let response = client
            .post(&url)
            .body("{}".repeat(EVENTS))
            .send()
            .await
            .unwrap();
        assert_eq!(response.version(), version);
        let answer: serde_json::Value =
            serde_json::from_slice(&response.bytes().await.unwrap()).unwrap();
        assert_eq!(answer["results"].as_array().unwrap().len(), EVENTS);
    }
}

#[tokio::test]
async fn an_intermediate_authority_admits_its_callers_and_not_those_of_its_root() {
    let gateway = Gateway::new(
        None,
        "tls: {cert: server.pem, key: server.key, client_ca: team.pem}\ntopics: {t: {partitions: 1}}",
    );
    let folder = gateway.folder.path().to_owned();
    certificate(&folder, "server");
    for (name, issuer) in [
        ("root", ""),
        ("team", "-CA root.pem -CAkey root.key"),
        ("member", "-CA team.pem -CAkey team.key"),
        ("outsider", "-CA root.pem -CAkey root.key"),
    ] {
        openssl(
            &folder,
            &format!(
                "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} -keyout {name}.key -out {name}.pem \
             -addext basicConstraints=CA:TRUE {issuer}"
            ),
        );
    }
    let gateway = gateway.started().await;
    let url = gateway.url("/v1/topics").replace("http", "https");
    let is_admitted = |options: &str| {
        let mut curl = Command::new("curl");
        // The second request resumes the first one's session on a new connection.
        curl.args([
            "--fail",
            "--fail-early",
            "--noproxy",
            "*",
            "--http1.1",
            "-H",
            "Connection: close",
            "--cacert",
            "server.pem",
            &url,
            &url,
        ]);
        run(curl.args(options.split_whitespace()).current_dir(&folder)).code == 0
    };
    assert!(is_admitted("--cert member.pem --key member.key"));
    assert!(is_admitted(
        "--cert member.pem --key member.key --tls-max 1.2"
    ));
    assert!(!is_admitted("--cert outsider.pem --key outsider.key"));
    assert!(!is_admitted(""));
}

#[test]
fn keys_are_read_in_any_form_and_a_wrong_or_encrypted_one_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let pem = certificate(folder, "server");
    certificate(folder, "other");
    openssl(
        folder,
        "pkey -in server.key -traditional -out traditional.key",
    );
    openssl(
        folder,
        "pkey -in server.key -aes256 -passout pass:secret -out encrypted.key",
    );
    let check = |key: &str| {
        fs::write(
            folder.join("both.pem"),
            [fs::read(folder.join(key)).unwrap(), pem.clone()].concat(),
        )
        .unwrap();
        let settings = format!(
            "kafka: {{brokers: [127.0.0.1:1]}}\ntopics: {{t: {{partitions: 1}}}}\ntls: {{cert: server.pem, key: {key}}}\n\
             schema_registry: {{url: 'https://127.0.0.1:1', identity: both.pem}}"
        );
        fs::write(folder.join("k.yaml"), settings).unwrap();
        run(binary()
            .args(["check", "--offline", "--config", "k.yaml"])
            .current_dir(folder))
    };
    let traditional = check("traditional.key");
    assert_eq!(traditional.code, 0, "{}", traditional.err);
    assert_contains(&check("other.key").err, "do not make a pair");
    let encrypted = check("encrypted.key").err;
    assert_contains(&encrypted, "no unencrypted private key");
    assert_contains(&encrypted, "expected a certificate and its private key");
}
