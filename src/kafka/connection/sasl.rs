//! Logging in to a broker: PLAIN, SCRAM and OAUTHBEARER.

use std::{num::NonZeroU32, sync::Arc, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use kafka_protocol::messages::{
    SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest,
};
use openssl::{
    hash::{MessageDigest, hash},
    pkcs5::pbkdf2_hmac,
};

use super::BrokerConnection;
use crate::{
    crypto::{self, HmacKey},
    kafka::{
        KafkaError,
        error::check,
        librdkafka::Properties,
        oauth::{Token, TokenSource},
    },
};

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
    Bearer(Arc<TokenSource>),
    /// With `sasl.oauthbearer.config`.
    UnsignedBearer(String),
}

impl Login {
    pub fn new(
        properties: &Properties,
        tokens: Option<Arc<TokenSource>>,
    ) -> Result<Self, KafkaError> {
        let text = |name| properties.text(name).unwrap_or_default();
        let name = text("sasl.mechanisms");
        let user = text("sasl.username");
        let password = text("sasl.password");
        let mechanism = match (name.as_str(), tokens) {
            ("PLAIN", _) => Mechanism::Plain { user, password },
            ("SCRAM-SHA-256", _) => Mechanism::Scram(Scram {
                user,
                password,
                hash: MessageDigest::sha256(),
            }),
            ("SCRAM-SHA-512", _) => Mechanism::Scram(Scram {
                user,
                password,
                hash: MessageDigest::sha512(),
            }),
            ("OAUTHBEARER", Some(tokens)) => Mechanism::Bearer(tokens),
            ("OAUTHBEARER", None)
                if properties.is("enable.sasl.oauthbearer.unsecure.jwt", "true") =>
            {
                Mechanism::UnsignedBearer(text("sasl.oauthbearer.config"))
            }
            ("OAUTHBEARER", None) => {
                return Err(KafkaError::Settings(
                    "OAUTHBEARER needs `sasl.oauthbearer.method: oidc`".into(),
                ));
            }
            _ => {
                let known =
                    "`sasl.mechanism` must be PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or OAUTHBEARER";
                return Err(KafkaError::Settings(known.into()));
            }
        };
        Ok(Self { name, mechanism })
    }

    /// Returns how long the session lasts, if the broker limits it.
    pub async fn run(
        &self,
        connection: &mut BrokerConnection,
    ) -> Result<Option<Duration>, KafkaError> {
        let handshake = SaslHandshakeRequest::default().with_mechanism(self.name.clone().into());
        let offer = connection.send(&handshake).await?;
        if let Err(error) = check(offer.error_code) {
            let offered =
                Vec::from_iter(offer.mechanisms.iter().map(|name| name.as_str())).join(", ");
            return Err(refused(format!(
                "the listener does not take {}, and offers [{offered}]; check `sasl.mechanism` ({error})",
                self.name
            )));
        }
        let last = match &self.mechanism {
            Mechanism::Plain { user, password } => {
                authenticate(connection, format!("\0{user}\0{password}")).await?
            }
            Mechanism::Scram(scram) => scram.run(connection).await?,
            Mechanism::Bearer(tokens) => present_token(connection, &tokens.token().await?).await?,
            Mechanism::UnsignedBearer(claims) => {
                present_token(connection, &Token::unsigned(claims)).await?
            }
        };
        let lifetime_ms = u64::try_from(last.session_lifetime_ms).unwrap_or(0);
        Ok((lifetime_ms > 0).then(|| Duration::from_millis(lifetime_ms)))
    }
}

fn refused(cause: impl std::fmt::Display) -> KafkaError {
    KafkaError::Authentication(cause.to_string())
}

async fn authenticate(
    connection: &mut BrokerConnection,
    message: String,
) -> Result<SaslAuthenticateResponse, KafkaError> {
    let response = connection
        .send(&SaslAuthenticateRequest::default().with_auth_bytes(message.into()))
        .await?;
    if let Err(error) = check(response.error_code) {
        let message = response
            .error_message
            .as_deref()
            .filter(|message| !message.is_empty());
        let cause = message.map_or_else(
            || error.to_string(),
            |message| format!("the broker says {message:?}"),
        );
        return Err(refused(format!(
            "check the user and password or token; {cause}"
        )));
    }
    Ok(response)
}

/// RFC 7628.
async fn present_token(
    connection: &mut BrokerConnection,
    token: &Token,
) -> Result<SaslAuthenticateResponse, KafkaError> {
    let mut message = format!("n,,\x01auth=Bearer {}\x01", token.value);
    for (name, value) in &token.extensions {
        message += &format!("{name}={value}\x01");
    }
    let response = authenticate(connection, message + "\x01").await?;
    if !response.auth_bytes.is_empty() {
        return Err(refused("the broker refused the token"));
    }
    Ok(response)
}

/// RFC 5802 as Kafka speaks it: without SASLprep, which general libraries apply and which changes some passwords.
struct Scram {
    user: String,
    password: String,
    hash: MessageDigest,
}

struct Proof {
    reply: String,
    /// What a broker that knows the password answers to the reply.
    expected: String,
}

impl Scram {
    async fn run(
        &self,
        connection: &mut BrokerConnection,
    ) -> Result<SaslAuthenticateResponse, KafkaError> {
        let nonce = STANDARD.encode(crypto::random_bytes::<24>());
        let challenge = authenticate(connection, format!("n,,{}", self.first_message(&nonce)))
            .await?
            .auth_bytes;
        let Some(proof) = self.prove(&nonce, &String::from_utf8_lossy(&challenge)) else {
            return Err(refused("the broker's challenge is not valid SCRAM"));
        };
        let last = authenticate(connection, proof.reply).await?;
        if !last.auth_bytes.starts_with(proof.expected.as_bytes()) {
            return Err(refused("the broker does not know the password"));
        }
        Ok(last)
    }

    fn first_message(&self, nonce: &str) -> String {
        format!(
            "n={},r={nonce}",
            self.user.replace('=', "=3D").replace(',', "=2C")
        )
    }

    fn prove(&self, nonce: &str, challenge: &str) -> Option<Proof> {
        let part = |name| {
            challenge
                .split(',')
                .find_map(|part| part.strip_prefix(name))
        };
        let joint_nonce = part("r=")?;
        let salt = STANDARD.decode(part("s=")?).ok()?;
        let iterations: NonZeroU32 = part("i=")?.parse().ok()?;
        if !joint_nonce.starts_with(nonce) || iterations.get() > MAX_ITERATIONS {
            return None;
        }
        let mut salted = vec![0; self.hash.size()];
        pbkdf2_hmac(
            self.password.as_bytes(),
            &salt,
            iterations.get() as usize,
            self.hash,
            &mut salted,
        )
        .ok()?;
        let sign = |key: &[u8], text: &str| HmacKey::new(self.hash, key).sign(&[text.as_bytes()]);

        let reply = format!("c=biws,r={joint_nonce}");
        let transcript = format!("{},{challenge},{reply}", self.first_message(nonce));
        let client_key = sign(&salted, "Client Key");
        let signature = sign(&hash(self.hash, &client_key).ok()?, &transcript);
        let proof: Vec<_> = client_key
            .iter()
            .zip(signature)
            .map(|(key, mask)| key ^ mask)
            .collect();
        let expected = sign(&sign(&salted, "Server Key"), &transcript);
        Some(Proof {
            reply: format!("{reply},p={}", STANDARD.encode(proof)),
            expected: format!("v={}", STANDARD.encode(expected)),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scram_gives_the_example_of_rfc_7677_and_refuses_a_foreign_nonce() {
        let scram = Scram {
            user: "user".into(),
            password: "pencil".into(),
            hash: MessageDigest::sha256(),
        };
        let challenge = "r=rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0,s=W22ZaJ0SNY7soEsUEjb6gQ==,i=4096";
        let proof = scram.prove("rOprNGfwEbeRWgbNEkqO", challenge).unwrap();
        assert!(
            proof
                .reply
                .ends_with(",p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ="),
            "{}",
            proof.reply
        );
        assert_eq!(
            proof.expected,
            "v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4="
        );
        assert!(scram.prove("another", challenge).is_none());
    }
}
