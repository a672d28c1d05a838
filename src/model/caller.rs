//! What is known of a request's sender.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub const CALLER_HEADER: &str = "keyway-caller";
/// The claim that has a token's or webhook's name, or a JWT's subject.
pub const NAME_CLAIM: &str = "name";

/// What `{caller:...}` reads.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Claims(BTreeMap<String, String>);

impl Claims {
    /// `name` replaces any claim that is called so. In a JWT, that is often a text which its holder chose.
    pub fn new(name: &str, mut claims: BTreeMap<String, String>) -> Self {
        claims.insert(NAME_CLAIM.into(), name.into());
        claims.retain(|_, value| !value.is_empty());
        Self(claims)
    }

    pub fn get(&self, claim: &str) -> Option<&str> {
        self.0.get(claim).map(String::as_str)
    }

    pub fn only(&self, is_wanted: impl Fn(&str) -> bool) -> Self {
        let mut claims = self.0.clone();
        claims.retain(|claim, _| is_wanted(claim));
        Self(claims)
    }
}
