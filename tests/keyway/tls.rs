//! TLS on the listeners.

use std::fs;

use reqwest::{Certificate, Identity, Version};

use crate::support::{
    gateway::{self, Gateway},
    pki::certificate,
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
        let pem = ["pem", "key"]
            .map(|suffix| fs::read(gateway.path(&format!("{caller}.{suffix}"))).unwrap())
            .concat();
        let client = gateway::client()
            .tls_certs_only([Certificate::from_pem(trusted).unwrap()])
            .identity(Identity::from_pem(&pem).unwrap());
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
