//! Basic authentication. bcrypt is slow on purpose, so it runs on another thread, one hash at a
//! time, and a password that has passed is remembered.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::StatusCode;
use hyper::header::HeaderValue;
use ring::digest::{Digest, SHA256, digest};

use super::setting_error::WebSettingError;
use crate::http::client::Client;
use crate::http::response::Rejection;
use crate::http::thread_pool::ThreadPool;

/// It has one thread, so that strangers' guesses take one core at most.
static HASHING: LazyLock<ThreadPool> = LazyLock::new(|| ThreadPool::new(1));

/// By user name.
#[derive(Default)]
pub(super) struct Passwords(BTreeMap<String, StoredPassword>);

struct StoredPassword {
    bcrypt_hash: String,
    /// A fast, salted digest of the password that last passed.
    verified: Cell<Option<Digest>>,
}

struct BasicCredentials {
    user: String,
    password: Vec<u8>,
}

impl Passwords {
    pub(super) fn new(hashes: BTreeMap<String, String>) -> Result<Self, WebSettingError> {
        let mut passwords = BTreeMap::new();
        for (user, bcrypt_hash) in hashes {
            let parts = bcrypt_hash.parse::<bcrypt::HashParts>();
            if !parts.is_ok_and(|parts| (4..=31).contains(&parts.get_cost())) {
                let problem =
                    format!("{user} needs a bcrypt hash, as from `htpasswd -nBC 10 {user}`");
                return Err(WebSettingError::new("basic_auth_users", problem));
            }
            passwords.insert(user, StoredPassword { bcrypt_hash, verified: Cell::default() });
        }
        Ok(Self(passwords))
    }

    pub(super) fn are_needed(&self) -> bool {
        !self.0.is_empty()
    }

    pub(super) async fn admit(
        &self,
        authorization: Option<&HeaderValue>,
        client: Client,
    ) -> Result<(), Rejection> {
        let unauthorized =
            || Rejection::new(StatusCode::UNAUTHORIZED, "a user and its password are needed");
        let BasicCredentials { user, password } =
            authorization.and_then(BasicCredentials::parse).ok_or_else(unauthorized)?;
        let stored = self.0.get(&user);
        // An unknown user is checked against another's hash, to take as long as a wrong password.
        let hash = stored.or(self.0.values().next()).ok_or_else(unauthorized)?.bcrypt_hash.clone();

        let salted = digest(&SHA256, &[hash.as_bytes(), &password].concat());
        let verified = stored.and_then(|stored| stored.verified.get());
        if verified.is_some_and(|verified| verified.as_ref() == salted.as_ref()) {
            return Ok(());
        }

        let verify = move || bcrypt::verify(password, &hash).unwrap_or(false);
        let is_correct = HASHING
            .run(client, verify)
            .await
            .map_err(|_| Rejection::unavailable("too many passwords are being checked"))?;
        match stored {
            Some(stored) if is_correct => {
                stored.verified.set(Some(salted));
                Ok(())
            }
            _ => Err(unauthorized()),
        }
    }
}

impl BasicCredentials {
    fn parse(header: &HeaderValue) -> Option<Self> {
        let (scheme, encoded) = header.to_str().ok()?.split_once(' ')?;
        if !scheme.eq_ignore_ascii_case("basic") {
            return None;
        }
        let pair = BASE64_STANDARD.decode(encoded.trim()).ok()?;
        let colon = pair.iter().position(|&byte| byte == b':')?;
        let user = String::from_utf8(pair[..colon].into()).ok()?;
        Some(Self { user, password: pair[colon + 1..].into() })
    }
}
