//! What the AWS credential chain needs of the process: files, variables, commands, HTTP and hashes.

use std::time::Duration;

use bytes::Bytes;
use openssl::{hash::MessageDigest, sha};
use reqsign_core::{
    CommandExecute, CommandOutput, Context, Error, FileRead, HttpSend, OsEnv, Result,
    crypto::CryptoProvider,
};

use crate::{
    crypto::{self, HmacKey},
    fetch,
};

const HTTP_TIMEOUT: Duration = Duration::from_secs(3);

pub fn context() -> Context {
    Context::new()
        .with_env(OsEnv)
        .with_file_read(Process)
        .with_command_execute(Process)
        .with_http_send(Process)
        .with_crypto(Process)
}

#[derive(Debug)]
struct Process;

fn failed(error: impl ToString) -> Error {
    Error::unexpected(error.to_string())
}

impl FileRead for Process {
    async fn file_read(&self, path: &str) -> Result<Vec<u8>> {
        Ok(tokio::fs::read(path).await?)
    }
}

impl CommandExecute for Process {
    async fn command_execute(&self, program: &str, args: &[&str]) -> Result<CommandOutput> {
        let output = tokio::process::Command::new(program)
            .args(args)
            .kill_on_drop(true)
            .output()
            .await?;
        Ok(CommandOutput {
            status: output.status.code().unwrap_or(-1),
            stdout: output.stdout,
            stderr: output.stderr,
        })
    }
}

impl HttpSend for Process {
    async fn http_send(&self, request: http::Request<Bytes>) -> Result<http::Response<Bytes>> {
        let describe = |error| failed(fetch::describe(error));
        let client = fetch::new_client(&request.uri().to_string(), HTTP_TIMEOUT)
            .await
            .map_err(describe)?;
        let response = client
            .execute(request.try_into().map_err(describe)?)
            .await
            .map_err(describe)?;
        let mut answer = http::Response::new(Bytes::new());
        *answer.status_mut() = response.status();
        *answer.headers_mut() = response.headers().clone();
        *answer.body_mut() = fetch::small_body(response).await.map_err(failed)?.into();
        Ok(answer)
    }
}

impl CryptoProvider for Process {
    fn sha1(&self, input: &[u8]) -> Result<[u8; 20]> {
        Ok(sha::sha1(input))
    }

    fn sha256(&self, input: &[u8]) -> Result<[u8; 32]> {
        Ok(crypto::sha256(input))
    }

    fn hmac_sha1(&self, key: &[u8], input: &[u8]) -> Result<[u8; 20]> {
        let hmac = HmacKey::new(MessageDigest::sha1(), key).sign(&[input]);
        hmac[..].try_into().map_err(failed)
    }

    fn hmac_sha256(&self, key: &[u8], input: &[u8]) -> Result<[u8; 32]> {
        let hmac = HmacKey::sha256(key).sign(&[input]);
        hmac[..].try_into().map_err(failed)
    }
}
