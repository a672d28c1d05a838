//! TLS to brokers. It uses the OpenSSL that librdkafka does, so that both accept the same certificates and keys.

use std::{fs, net::IpAddr, path::Path, pin::Pin};

use anyhow::Context;
use openssl::{
    pkcs12::Pkcs12,
    pkey::PKey,
    ssl::{Ssl, SslContext, SslContextBuilder, SslMethod, SslMode, SslVerifyMode},
    x509::{X509, verify::X509VerifyFlags},
};
use tokio::net::TcpStream;
use tokio_openssl::SslStream;

use super::dialer::Properties;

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
    pub fn new(given: &Properties) -> anyhow::Result<Self> {
        let mut setup = Setup { context: SslContext::builder(SslMethod::tls_client())?, given };
        let verifies = given.is("enable.ssl.certificate.verification", "true");
        setup.context.set_verify(if verifies { SslVerifyMode::PEER } else { SslVerifyMode::NONE });
        setup.context.set_mode(SslMode::ACCEPT_MOVING_WRITE_BUFFER | SslMode::ENABLE_PARTIAL_WRITE);
        setup.apply("ssl.cipher.suites", |context, list| Ok(context.set_cipher_list(list)?))?;
        setup.apply("ssl.curves.list", |context, list| Ok(context.set_groups_list(list)?))?;
        setup.apply("ssl.sigalgs.list", |context, list| Ok(context.set_sigalgs_list(list)?))?;
        setup.trust()?;
        setup.present()?;
        let checks_name = !given.is("ssl.endpoint.identification.algorithm", "none");
        Ok(Self { context: setup.context.build(), checks_name })
    }

    pub async fn secure(&self, stream: TcpStream, host: &str) -> anyhow::Result<SslStream<TcpStream>> {
        let (mut session, host) = (Ssl::new(&self.context)?, host.trim_end_matches('.'));
        let ip = host.parse::<IpAddr>().ok();
        if ip.is_none() {
            session.set_hostname(host)?;
        }
        match ip {
            _ if !self.checks_name => {}
            Some(ip) => session.param_mut().set_ip(ip)?,
            None => session.param_mut().set_host(host)?,
        }
        let mut stream = SslStream::new(session, stream)?;
        Pin::new(&mut stream).connect().await.context("TLS failed")?;
        Ok(stream)
    }
}

impl Setup<'_> {
    fn apply(
        &mut self,
        name: &str,
        apply: impl FnOnce(&mut SslContextBuilder, &str) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let Some(value) = self.given.text(name) else { return Ok(()) };
        apply(&mut self.context, &value).with_context(|| format!("cannot use `{name}`"))
    }

    fn trust(&mut self) -> anyhow::Result<()> {
        let location = self.given.text("ssl.ca.location").filter(|location| location != "probe");
        if location.is_some() {
            self.apply("ssl.ca.location", |context, location| load_authorities(context, Path::new(location)))?;
        } else if self.given.text("ssl.ca.pem").is_none() {
            let system = openssl_probe::probe();
            system
                .cert_file
                .iter()
                .chain(&system.cert_dir)
                .for_each(|path| drop(load_authorities(&mut self.context, path)));
        }
        self.apply("ssl.ca.pem", |context, pem| {
            let mut authorities = X509::stack_from_pem(pem.as_bytes())?.into_iter();
            Ok(authorities.try_for_each(|authority| context.cert_store_mut().add_cert(authority))?)
        })?;
        self.apply("ssl.crl.location", |context, location| {
            load_authorities(context, Path::new(location))?;
            Ok(context.cert_store_mut().set_flags(X509VerifyFlags::CRL_CHECK)?)
        })
    }

    fn present(&mut self) -> anyhow::Result<()> {
        let [key_password, store_password] =
            ["ssl.key.password", "ssl.keystore.password"].map(|name| self.given.text(name).unwrap_or_default());
        let set_key = |context: &mut SslContextBuilder, pem: &[u8]| {
            let key = PKey::private_key_from_pem_passphrase(pem, key_password.as_bytes())?;
            Ok(context.set_private_key(&key)?)
        };
        self.apply("ssl.certificate.location", |context, path| Ok(context.set_certificate_chain_file(path)?))?;
        self.apply("ssl.certificate.pem", |context, pem| set_chain(context, X509::stack_from_pem(pem.as_bytes())?))?;
        self.apply("ssl.key.location", |context, path| set_key(context, &fs::read(path)?))?;
        self.apply("ssl.key.pem", |context, pem| set_key(context, pem.as_bytes()))?;
        self.apply("ssl.keystore.location", |context, path| {
            let store = Pkcs12::from_der(&fs::read(path)?)?.parse2(&store_password)?;
            set_chain(context, store.cert.into_iter().chain(store.ca.into_iter().flatten()))?;
            Ok(context.set_private_key(&*store.pkey.context("it holds no key")?)?)
        })
    }
}

fn load_authorities(context: &mut SslContextBuilder, path: &Path) -> anyhow::Result<()> {
    Ok(context.load_verify_locations(Some(path).filter(|_| !path.is_dir()), Some(path).filter(|_| path.is_dir()))?)
}

fn set_chain(context: &mut SslContextBuilder, chain: impl IntoIterator<Item = X509>) -> anyhow::Result<()> {
    let mut chain = chain.into_iter();
    context.set_certificate(&*chain.next().context("it holds no certificate")?)?;
    Ok(chain.try_for_each(|issuer| context.add_extra_chain_cert(issuer))?)
}
