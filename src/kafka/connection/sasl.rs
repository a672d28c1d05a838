//! Logging in to a broker, by the mechanisms that librdkafka is built with here.

use std::{num::NonZeroU32, sync::Arc, time::Duration};

use anyhow::{Context, bail, ensure};
use aws_lc_rs::{digest::digest, hmac, pbkdf2};
use base64::{Engine, engine::general_purpose::STANDARD};
use kafka_protocol::messages::{
    SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest,
};

use super::{BrokerConnection, check, connector::Properties};
use crate::kafka::oauth::{self, TokenSource};

/// A broker allows 16,384; many more would only keep the gateway busy.
const MAX_ITERATIONS: u32 = 100_000;

pub struct Login {
    name: String,
    mechanism: Mechanism,
}

enum Mechanism {
    Plain {
        user: String,
        password: String,
    },
    Scram(Scram),
    Granted(Arc<TokenSource>),
    /// With `sasl.oauthbearer.config`.
    Unsigned(String),
}

impl Login {
    pub fn new(given: &Properties, tokens: Option<Arc<TokenSource>>) -> anyhow::Result<Self> {
        let [name, user, password, claims] = [
            "sasl.mechanisms",
            "sasl.username",
            "sasl.password",
            "sasl.oauthbearer.config",
        ]
        .map(|property| given.text(property).unwrap_or_default());
        let mechanism = match (name.as_str(), tokens) {
            ("PLAIN", _) => Mechanism::Plain { user, password },
            ("SCRAM-SHA-256", _) => Mechanism::Scram(Scram {
                user,
                password,
                hmac: hmac::HMAC_SHA256,
                salting: pbkdf2::PBKDF2_HMAC_SHA256,
            }),
            ("SCRAM-SHA-512", _) => Mechanism::Scram(Scram {
                user,
                password,
                hmac: hmac::HMAC_SHA512,
                salting: pbkdf2::PBKDF2_HMAC_SHA512,
            }),
            ("OAUTHBEARER", Some(tokens)) => Mechanism::Granted(tokens),
            ("OAUTHBEARER", None) if given.is("enable.sasl.oauthbearer.unsecure.jwt", "true") => {
                Mechanism::Unsigned(claims)
            }
            ("OAUTHBEARER", None) => bail!("OAUTHBEARER needs `sasl.oauthbearer.method: oidc`"),
            _ => {
                bail!("`sasl.mechanism` must be PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or OAUTHBEARER")
            }
        };
        Ok(Self { name, mechanism })
    }

    /// Returns how long the session lasts, if the broker limits it.
    pub async fn run(&self, link: &mut BrokerConnection) -> anyhow::Result<Option<Duration>> {
        check(
            link.ask(&SaslHandshakeRequest::default().with_mechanism(self.name.clone().into()))
                .await?
                .error_code,
        )?;
        let last = match &self.mechanism {
            Mechanism::Plain { user, password } => {
                say(link, format!("\0{user}\0{password}")).await?
            }
            Mechanism::Scram(scram) => scram.run(link).await?,
            Mechanism::Granted(tokens) => {
                let source = tokens.clone();
                let token = tokio::task::spawn_blocking(move || source.token())
                    .await?
                    .map_err(anyhow::Error::msg)?;
                bear(link, &token.value, &tokens.extensions).await?
            }
            Mechanism::Unsigned(claims) => {
                let (token, extensions) = oauth::unsigned_token(claims);
                bear(link, &token, &extensions).await?
            }
        };
        Ok((last.session_lifetime_ms > 0)
            .then(|| Duration::from_millis(last.session_lifetime_ms as u64)))
    }
}

async fn say(
    link: &mut BrokerConnection,
    message: String,
) -> anyhow::Result<SaslAuthenticateResponse> {
    let answer = link
        .ask(&SaslAuthenticateRequest::default().with_auth_bytes(message.into()))
        .await?;
    check(answer.error_code)?;
    Ok(answer)
}

/// RFC 7628. `extensions` has names and values in turn.
async fn bear(
    link: &mut BrokerConnection,
    token: &str,
    extensions: &[String],
) -> anyhow::Result<SaslAuthenticateResponse> {
    let extensions: String = extensions
        .chunks(2)
        .map(|pair| pair.join("=") + "\x01")
        .collect();
    let answer = say(
        link,
        format!("n,,\x01auth=Bearer {token}\x01{extensions}\x01"),
    )
    .await?;
    ensure!(answer.auth_bytes.is_empty(), "the broker refused the token");
    Ok(answer)
}

/// RFC 5802 as Kafka speaks it: without SASLprep, which general libraries apply and which changes some passwords.
struct Scram {
    user: String,
    password: String,
    hmac: hmac::Algorithm,
    salting: pbkdf2::Algorithm,
}

impl Scram {
    async fn run(&self, link: &mut BrokerConnection) -> anyhow::Result<SaslAuthenticateResponse> {
        let mut nonce = [0; 24];
        aws_lc_rs::rand::fill(&mut nonce)?;
        let nonce = STANDARD.encode(nonce);
        let challenge = say(link, format!("n,,{}", self.opening(&nonce)))
            .await?
            .auth_bytes;
        let (reply, expected) = self.prove(&nonce, str::from_utf8(&challenge)?)?;
        let last = say(link, reply).await?;
        ensure!(
            last.auth_bytes.starts_with(expected.as_bytes()),
            "the broker does not know the password"
        );
        Ok(last)
    }

    fn opening(&self, nonce: &str) -> String {
        format!(
            "n={},r={nonce}",
            self.user.replace('=', "=3D").replace(',', "=2C")
        )
    }

    /// The reply to a challenge, and what a broker that knows the password says to that.
    fn prove(&self, nonce: &str, challenge: &str) -> anyhow::Result<(String, String)> {
        let part = |name| {
            challenge
                .split(',')
                .find_map(|part| part.strip_prefix(name))
                .context("an odd challenge")
        };
        let (joint_nonce, salt) = (part("r=")?, STANDARD.decode(part("s=")?)?);
        let iterations: NonZeroU32 = part("i=")?.parse()?;
        ensure!(
            joint_nonce.starts_with(nonce) && iterations.get() <= MAX_ITERATIONS,
            "an odd challenge"
        );
        let hash = self.hmac.digest_algorithm();
        let mut salted = vec![0; hash.output_len()];
        pbkdf2::derive(
            self.salting,
            iterations,
            &salt,
            self.password.as_bytes(),
            &mut salted,
        );
        let sign =
            |key: &[u8], text: &str| hmac::sign(&hmac::Key::new(self.hmac, key), text.as_bytes());

        let reply = format!("c=biws,r={joint_nonce}");
        let transcript = format!("{},{challenge},{reply}", self.opening(nonce));
        let client_key = sign(&salted, "Client Key");
        let signature = sign(digest(hash, client_key.as_ref()).as_ref(), &transcript);
        let proof: Vec<_> = client_key
            .as_ref()
            .iter()
            .zip(signature.as_ref())
            .map(|(key, mask)| key ^ mask)
            .collect();
        let expected = sign(sign(&salted, "Server Key").as_ref(), &transcript);
        Ok((
            format!("{reply},p={}", STANDARD.encode(proof)),
            format!("v={}", STANDARD.encode(expected)),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scram_gives_the_example_of_rfc_7677_and_refuses_a_foreign_nonce() {
        let (user, password) = ("user".into(), "pencil".into());
        let scram = Scram {
            user,
            password,
            hmac: hmac::HMAC_SHA256,
            salting: pbkdf2::PBKDF2_HMAC_SHA256,
        };
        let challenge = "r=rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0,s=W22ZaJ0SNY7soEsUEjb6gQ==,i=4096";
        let (reply, expected) = scram.prove("rOprNGfwEbeRWgbNEkqO", challenge).unwrap();
        assert!(
            reply.ends_with(",p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ="),
            "{reply}"
        );
        assert_eq!(expected, "v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=");
        assert!(scram.prove("another", challenge).is_err());
    }
}
