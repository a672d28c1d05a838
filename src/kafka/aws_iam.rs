//! The OAUTHBEARER token of Amazon MSK, which is a URL signed with the process's AWS credentials.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use jiff::Timestamp;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqsign_aws_v4::{
    AssumeRoleWithWebIdentityCredentialProvider, Credential, DefaultCredentialProvider,
    ECSCredentialProvider, EMPTY_STRING_SHA256, IMDSv2CredentialProvider,
};
use reqsign_core::ProvideCredential;

use super::{aws_context, oauth::Token};
use crate::crypto::{HmacKey, sha256};

const LIFETIME_SECONDS: i64 = 900;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'~');
const NO_CREDENTIALS: &str = "found no credentials in the environment, the shared files, a web identity, the container or the instance";

/// The credentials are looked up anew each time, so that rotated ones are picked up.
pub async fn token(region: &str) -> Result<Token, String> {
    let credential = find_credential()
        .await
        .map_err(|error| error.to_string())?
        .ok_or(NO_CREDENTIALS)?;
    let now = Timestamp::now();
    let mut expires = now.as_second() + LIFETIME_SECONDS;
    // A token is no good once the credentials that signed it have expired.
    if let Some(end) = credential.expires_in {
        expires = expires.min(end.as_second());
    }
    if expires <= now.as_second() {
        return Err("the credentials have expired".into());
    }
    Ok(Token {
        value: URL_SAFE_NO_PAD.encode(signed_url(region, &credential, now)),
        extensions: Vec::new(),
        expires_ms: expires * 1000,
    })
}

/// As with AWS's own tools, a source that is set up and fails ends the search. The library's chain would go on, and
/// after one failure of STS a pod would log in with its node's role.
async fn find_credential() -> reqsign_core::Result<Option<Credential>> {
    let context = aws_context::context();
    let local = DefaultCredentialProvider::builder()
        .no_web_identity()
        .no_ecs()
        .no_imds()
        .build();
    if let Some(credential) = local.provide_credential(&context).await? {
        return Ok(Some(credential));
    }
    let is_set = |name| context.env_var(name).is_some_and(|value| !value.is_empty());
    if is_set("AWS_WEB_IDENTITY_TOKEN_FILE") {
        AssumeRoleWithWebIdentityCredentialProvider::new()
            .provide_credential(&context)
            .await
    } else if is_set("AWS_CONTAINER_CREDENTIALS_FULL_URI")
        || is_set("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI")
    {
        ECSCredentialProvider::new()
            .provide_credential(&context)
            .await
    } else {
        Ok(IMDSv2CredentialProvider::new()
            .provide_credential(&context)
            .await
            .ok()
            .flatten())
    }
}

/// Signature Version 4 in the query. The library's signer cannot do it, since MSK wants the hash of an empty body
/// where that one signs `UNSIGNED-PAYLOAD`.
fn signed_url(region: &str, credential: &Credential, now: Timestamp) -> String {
    let host = format!("kafka.{region}.amazonaws.com");
    let time = now.strftime("%Y%m%dT%H%M%SZ").to_string();
    let scope = format!(
        "{}/{region}/kafka-cluster/aws4_request",
        now.strftime("%Y%m%d")
    );

    // The parameters are signed in this order, which is that of their names.
    let mut parameters = vec![
        ("Action", "kafka-cluster:Connect".to_owned()),
        ("X-Amz-Algorithm", "AWS4-HMAC-SHA256".to_owned()),
        (
            "X-Amz-Credential",
            format!("{}/{scope}", credential.access_key_id),
        ),
        ("X-Amz-Date", time.clone()),
        ("X-Amz-Expires", LIFETIME_SECONDS.to_string()),
    ];
    if let Some(token) = &credential.session_token {
        parameters.push(("X-Amz-Security-Token", token.clone()));
    }
    parameters.push(("X-Amz-SignedHeaders", "host".to_owned()));
    let pairs: Vec<_> = parameters
        .iter()
        .map(|(name, value)| format!("{name}={}", utf8_percent_encode(value, ESCAPED)))
        .collect();
    let query = pairs.join("&");

    let request = format!("GET\n/\n{query}\nhost:{host}\n\nhost\n{EMPTY_STRING_SHA256}");
    let request_hash = const_hex::encode(sha256(request.as_bytes()));
    let signed_text = format!("AWS4-HMAC-SHA256\n{time}\n{scope}\n{request_hash}");
    let mut key = format!("AWS4{}", credential.secret_access_key).into_bytes();
    for part in scope.split('/') {
        key = sign(&key, part);
    }
    let signature = const_hex::encode(sign(&key, &signed_text));
    let version = env!("CARGO_PKG_VERSION");
    format!("https://{host}/?{query}&X-Amz-Signature={signature}&User-Agent=keyway%2F{version}")
}

fn sign(key: &[u8], text: &str) -> Vec<u8> {
    HmacKey::sha256(key).sign(&[text.as_bytes()])
}
