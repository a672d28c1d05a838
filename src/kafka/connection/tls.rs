//! TLS to brokers. It accepts the same certificates and keys as librdkafka.

use std::{fs, net::IpAddr, path::Path, pin::Pin};

use openssl::{
    error::ErrorStack,
    pkcs12::Pkcs12,
    pkey::PKey,
    ssl::{Ssl, SslContext, SslContextBuilder, SslMethod, SslMode, SslVerifyMode},
    x509::{X509, X509VerifyResult, verify::X509VerifyFlags},
};
use tokio::net::TcpStream;
use tokio_openssl::SslStream;

use super::certificate::set_chain;
use crate::kafka::{KafkaError, librdkafka::Properties};

/// What OpenSSL or the file system says of one property.
pub type SetupResult = Result<(), Box<dyn std::error::Error>>;

pub struct Tls {
    context: SslContext,
    checks_name: bool,
}

/// A context in the making. An error names its property, and never the value.
struct Setup<'a> {
    context: SslContextBuilder,
    given: &'a Properties,
}

impl Tls {
    pub fn new(given: &Properties) -> Result<Self, KafkaError> {
        let mut setup = Setup {
            context: SslContext::builder(SslMethod::tls_client()).map_err(std::io::Error::from)?,
            given,
        };
        let verifies = given.is("enable.ssl.certificate.verification", "true");
        setup.context.set_verify(if verifies {
            SslVerifyMode::PEER
        } else {
            SslVerifyMode::NONE
        });
        setup
            .context
            .set_mode(SslMode::ACCEPT_MOVING_WRITE_BUFFER | SslMode::ENABLE_PARTIAL_WRITE);
        setup.context.set_read_ahead(true);
        setup.apply("ssl.cipher.suites", |context, list| {
            Ok(context.set_cipher_list(list)?)
        })?;
        setup.apply("ssl.curves.list", |context, list| {
            Ok(context.set_groups_list(list)?)
        })?;
        setup.apply("ssl.sigalgs.list", |context, list| {
            Ok(context.set_sigalgs_list(list)?)
        })?;
        setup.trust()?;
        setup.present()?;
        let checks_name = !given.is("ssl.endpoint.identification.algorithm", "none");
        Ok(Self {
            context: setup.context.build(),
            checks_name,
        })
    }

    pub async fn secure(
        &self,
        stream: TcpStream,
        host: &str,
    ) -> Result<SslStream<TcpStream>, KafkaError> {
        let session = self
            .session_for(host.trim_end_matches('.'))
            .map_err(std::io::Error::from)?;

        let mut stream = SslStream::new(session, stream).map_err(std::io::Error::from)?;
        let Err(error) = Pin::new(&mut stream).connect().await else {
            return Ok(stream);
        };
        let verification = stream.ssl().verify_result();
        if verification != X509VerifyResult::OK {
            let cause = verification.error_string();
            return Err(KafkaError::Tls(format!(
                "the broker's certificate is not trusted; check ssl.ca.location: {cause}"
            )));
        }
        Err(match error.into_io_error() {
            Ok(error) => error.into(),
            Err(error) => KafkaError::Tls(format!(
                "the broker refused TLS; check security.protocol and the client certificate: {error}"
            )),
        })
    }

    fn session_for(&self, host: &str) -> Result<Ssl, ErrorStack> {
        let mut session = Ssl::new(&self.context)?;
        let ip = host.parse::<IpAddr>().ok();
        if ip.is_none() {
            session.set_hostname(host)?;
        }
        if self.checks_name {
            match ip {
                Some(ip) => session.param_mut().set_ip(ip)?,
                None => session.param_mut().set_host(host)?,
            }
        }
        Ok(session)
    }
}

impl Setup<'_> {
    fn apply(
        &mut self,
        name: &str,
        apply: impl FnOnce(&mut SslContextBuilder, &str) -> SetupResult,
    ) -> Result<(), KafkaError> {
        let Some(value) = self.given.text(name) else {
            return Ok(());
        };
        apply(&mut self.context, &value)
            .map_err(|error| KafkaError::Settings(format!("cannot use `{name}`: {error}")))
    }

    fn trust(&mut self) -> Result<(), KafkaError> {
        let location = self
            .given
            .text("ssl.ca.location")
            .filter(|location| location != "probe");
        if location.is_some() {
            self.apply("ssl.ca.location", |context, location| {
                load_authorities(context, Path::new(location))
            })?;
        } else if self.given.text("ssl.ca.pem").is_none() {
            let system = openssl_probe::probe();
            for path in system.cert_file.iter().chain(&system.cert_dir) {
                drop(load_authorities(&mut self.context, path));
            }
        }
        self.apply("ssl.ca.pem", |context, pem| {
            let mut authorities = X509::stack_from_pem(pem.as_bytes())?.into_iter();
            Ok(authorities
                .try_for_each(|authority| context.cert_store_mut().add_cert(authority))?)
        })?;
        self.apply("ssl.crl.location", |context, location| {
            load_authorities(context, Path::new(location))?;
            Ok(context
                .cert_store_mut()
                .set_flags(X509VerifyFlags::CRL_CHECK)?)
        })
    }

    fn present(&mut self) -> Result<(), KafkaError> {
        let [key_password, store_password] = ["ssl.key.password", "ssl.keystore.password"]
            .map(|name| self.given.text(name).unwrap_or_default());
        let set_key = |context: &mut SslContextBuilder, pem: &[u8]| {
            let key = PKey::private_key_from_pem_passphrase(pem, key_password.as_bytes())?;
            Ok(context.set_private_key(&key)?)
        };
        self.apply("ssl.certificate.location", |context, path| {
            set_chain(context, X509::stack_from_pem(&fs::read(path)?)?)
        })?;
        self.apply("ssl.certificate.pem", |context, pem| {
            set_chain(context, X509::stack_from_pem(pem.as_bytes())?)
        })?;
        self.apply("ssl.key.location", |context, path| {
            set_key(context, &fs::read(path)?)
        })?;
        self.apply("ssl.key.pem", |context, pem| {
            set_key(context, pem.as_bytes())
        })?;
        self.apply("ssl.keystore.location", |context, path| {
            let store = Pkcs12::from_der(&fs::read(path)?)?.parse2(&store_password)?;
            set_chain(
                context,
                store.cert.into_iter().chain(store.ca.into_iter().flatten()),
            )?;
            Ok(context.set_private_key(&*store.pkey.ok_or("it holds no key")?)?)
        })
    }
}

fn load_authorities(context: &mut SslContextBuilder, path: &Path) -> SetupResult {
    Ok(context.load_verify_locations(
        Some(path).filter(|_| !path.is_dir()),
        Some(path).filter(|_| path.is_dir()),
    )?)
}

#[cfg(test)]
mod tests {
    use openssl::{
        asn1::Asn1Time,
        hash::MessageDigest,
        pkey::Private,
        ssl::SslAcceptor,
        x509::{X509Name, extension::SubjectAlternativeName},
    };
    use rdkafka::ClientConfig;

    use super::*;

    fn self_signed(name: &str) -> anyhow::Result<(X509, PKey<Private>)> {
        let key = PKey::ec_gen("prime256v1")?;
        let mut subject = X509Name::builder()?;
        let mut draft = X509::builder()?;
        subject.append_entry_by_text("CN", name)?;
        let subject = subject.build();
        draft.set_version(2)?;
        draft.set_subject_name(&subject)?;
        draft.set_issuer_name(&subject)?;
        draft.set_pubkey(&key)?;
        draft.set_not_before(&*Asn1Time::from_unix(0)?)?;
        draft.set_not_after(&*Asn1Time::days_from_now(1)?)?;
        draft.append_extension(
            SubjectAlternativeName::new()
                .dns(name)
                .ip("10.0.0.1")
                .build(&draft.x509v3_context(None, None))?,
        )?;
        draft.sign(&key, MessageDigest::sha256())?;
        Ok((draft.build(), key))
    }

    #[tokio::test]
    async fn a_broker_needs_a_trusted_certificate_for_its_name_unless_that_is_switched_off()
    -> anyhow::Result<()> {
        let ((own, key), (other, _)) = (self_signed("broker.test")?, self_signed("other.test")?);
        let mut acceptor = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls())?;
        acceptor.set_certificate(&own)?;
        acceptor.set_private_key(&key)?;
        let acceptor = acceptor.build();
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
        for (trusted, host, property, is_accepted) in [
            (Some(&own), "broker.test.", None, true),
            (Some(&own), "10.0.0.1", None, true),
            (Some(&own), "other.test", None, false),
            (Some(&own), "10.0.0.2", None, false),
            (Some(&other), "broker.test", None, false),
            (None, "broker.test", None, false),
            (
                Some(&own),
                "other.test",
                Some(("ssl.endpoint.identification.algorithm", "none")),
                true,
            ),
            (
                Some(&other),
                "broker.test",
                Some(("ssl.endpoint.identification.algorithm", "none")),
                false,
            ),
            (
                Some(&other),
                "broker.test",
                Some(("enable.ssl.certificate.verification", "false")),
                true,
            ),
        ] {
            let mut settings = ClientConfig::new();
            settings.extend(property.map(|(name, value)| (name.to_owned(), value.to_owned())));
            if let Some(authority) = trusted {
                settings.set("ssl.ca.pem", String::from_utf8(authority.to_pem()?)?);
            }
            let tls = Tls::new(&Properties::new(&settings)?)?;
            let client = TcpStream::connect(listener.local_addr()?).await?;
            let mut server =
                SslStream::new(Ssl::new(acceptor.context())?, listener.accept().await?.0)?;
            let (secured, _) =
                tokio::join!(tls.secure(client, host), Pin::new(&mut server).accept());
            assert_eq!(secured.is_ok(), is_accepted, "{host} {property:?}");
        }
        Ok(())
    }
}
