//! The token file. Any word of a bad line may be a secret, so errors quote none.

use std::collections::HashSet;

use ring::digest::{SHA256, digest};
use subtle::{ConditionallySelectable, ConstantTimeEq};

use crate::arena::{Caller, Role};

const MIN_TOKEN_LEN: usize = 16;

/// Tokens are compared by their digests, so the time taken does not reveal a token's length.
type Digest = [u8; 32];

pub(crate) struct Tokens(Vec<(Digest, Caller)>);

fn digest_of(token: &str) -> Digest {
    let found = digest(&SHA256, token.as_bytes());
    found.as_ref().try_into().expect("SHA-256 has 32 bytes")
}

fn parse_line(words: &[&str]) -> Result<(Digest, Caller), String> {
    let &[identity, role, token] = words else {
        return Err("it must have three words: IDENTITY, read or write, and TOKEN".into());
    };
    let role = match role.to_ascii_lowercase().as_str() {
        "read" => Role::Read,
        "write" => Role::Write,
        _ => return Err("its second word must be read or write".into()),
    };
    // RFC 6750's characters.
    let fits = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~+/=".contains(&byte);
    if token.len() < MIN_TOKEN_LEN || !token.bytes().all(fits) {
        return Err(format!(
            "a token is {MIN_TOKEN_LEN} or more ASCII letters, digits and -._~+/=, without quotes"
        ));
    }
    let identity = Some(identity.into());
    Ok((digest_of(token), Caller { identity, role }))
}

impl Tokens {
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self, String> {
        let text = str::from_utf8(bytes).map_err(|_| "it must be saved as UTF-8")?;
        let mut tokens = Vec::new();
        let mut seen = HashSet::new();
        for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
            // Otherwise a comment would hide every token after it.
            if line.trim().contains('\r') {
                return Err(format!(
                    "line {number}: it has CR-only line ends; save the file with LF or CRLF"
                ));
            }
            let words = line.split_whitespace();
            let words: Vec<_> = words.take_while(|word| !word.starts_with('#')).collect();
            if words.is_empty() {
                continue;
            }
            let token = parse_line(&words).map_err(|cause| format!("line {number}: {cause}"))?;
            if !seen.insert(token.0) {
                return Err(format!("line {number}: an earlier line has its token"));
            }
            tokens.push(token);
        }
        Ok(Self(tokens))
    }

    /// Finds a token's owner. It takes the same time whichever token matches, or if none does.
    pub(super) fn find(&self, token: &str) -> Option<Caller> {
        let given = digest_of(token);
        let mut found = u64::MAX;
        for (nth, (known, _)) in (0..).zip(&self.0) {
            found.conditional_assign(&nth, known.ct_eq(&given));
        }
        self.0.get(found as usize).map(|(_, caller)| caller.clone())
    }
}
