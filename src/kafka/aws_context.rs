//! What the AWS credential chain needs of the process: files, variables, commands, HTTP and hashes.

use std::time::Duration;

use aws_lc_rs::{digest, hmac};
use bytes::Bytes;
use reqsign_core::{
    CommandExecute, CommandOutput, Context, Error, FileRead, HttpSend, OsEnv, Result,
    crypto::CryptoProvider,
};

use crate::fetch;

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
        let client = fetch::client_for(&request.uri().to_string(), HTTP_TIMEOUT)
            .build()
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
        digest::digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, input)
            .as_ref()
            .try_into()
            .map_err(failed)
    }

    fn sha256(&self, input: &[u8]) -> Result<[u8; 32]> {
        digest::digest(&digest::SHA256, input)
            .as_ref()
            .try_into()
            .map_err(failed)
    }

    fn hmac_sha1(&self, key: &[u8], input: &[u8]) -> Result<[u8; 20]> {
        let key = hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, key);
        hmac::sign(&key, input).as_ref().try_into().map_err(failed)
    }

    fn hmac_sha256(&self, key: &[u8], input: &[u8]) -> Result<[u8; 32]> {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), input)
            .as_ref()
            .try_into()
            .map_err(failed)
    }
}
