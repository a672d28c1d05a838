//! Keys and certificates, made with openssl.

use std::{path::Path, process::Command};

use super::succeed;

/// Writes `NAME.pem` and `NAME.key`: a self-signed certificate for loopback, fit for a server or a client.
pub fn certificate(folder: &Path, name: &str) -> Vec<u8> {
    let arguments = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN={name} -keyout {name}.key -out {name}.pem \
         -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    );
    succeed(
        Command::new("openssl")
            .args(arguments.split_whitespace())
            .current_dir(folder),
    );
    std::fs::read(folder.join(format!("{name}.pem"))).unwrap()
}
