//! The token file. Any word of a bad line may be a secret, so errors quote none.

use std::collections::{HashMap, HashSet};

use ring::digest::{SHA256, digest};
use subtle::{ConditionallySelectable, ConstantTimeEq};

use super::shares::Settings;
use crate::arena::{Caller, Identity, Role};

const MIN_TOKEN_LEN: usize = 16;

/// Tokens are compared by their digests, so the time taken does not reveal a token's length.
type Digest = [u8; 32];

pub(crate) struct Tokens(Vec<(Digest, Caller)>);

fn digest_of(token: &str) -> Digest {
    let found = digest(&SHA256, token.as_bytes());
    found.as_ref().try_into().expect("SHA-256 has 32 bytes")
}

/// Adds the line's settings to its identity's.
fn parse_line(
    words: &[&str],
    settings: &mut HashMap<Identity, Settings>,
) -> Result<(Digest, Caller), String> {
    let &[identity, role, token, ref rest @ ..] = words else {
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
    let caller = Caller::new(Some(identity.into()), role);
    let own = settings.entry(caller.identity.clone()).or_default();
    rest.iter().try_for_each(|word| own.add(word))?;
    Ok((digest_of(token), caller))
}

impl Tokens {
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self, String> {
        let text = str::from_utf8(bytes).map_err(|_| "it must be saved as UTF-8")?;
        let mut tokens = Vec::new();
        let mut settings = HashMap::new();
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
            let token = parse_line(&words, &mut settings)
                .map_err(|cause| format!("line {number}: {cause}"))?;
            if !seen.insert(token.0) {
                return Err(format!("line {number}: an earlier line has its token"));
            }
            tokens.push(token);
        }
        for (_, caller) in &mut tokens {
            caller.share = settings[&caller.identity].share(settings.len() == 1);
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arena::Share;

    /// The shares of the lines of a file, in which `TOKEN` stands for a new token.
    fn shares(lines: &[&str]) -> Result<Vec<Share>, String> {
        let with_token = |(nth, line): (_, &&str)| line.replace("TOKEN", &format!("{nth:016}"));
        let lines: Vec<_> = lines.iter().enumerate().map(with_token).collect();
        let Tokens(tokens) = Tokens::parse(lines.join("\n").as_bytes())?;
        Ok(tokens.iter().map(|(_, caller)| caller.share).collect())
    }

    #[test]
    fn only_one_of_several_identities_leaves_room_by_default() {
        let alone = shares(&["a read TOKEN", "a write TOKEN"]);
        assert_eq!(alone.unwrap(), [Share::WHOLE; 2]);
        let several = shares(&["a read TOKEN", "b read TOKEN"]);
        assert_eq!(several.unwrap(), [Share::of_each(0.75); 2]);
    }

    #[test]
    fn settings_hold_for_all_of_an_identitys_tokens() {
        let lines = [
            "a read TOKEN Memory=12.5% weight=3",
            "a read TOKEN share=50% weight=3 # x",
        ];
        let share = Share {
            weight: 3.0,
            memory: 0.125,
            ..Share::of_each(0.5)
        };
        assert_eq!(shares(&lines).unwrap(), [share; 2]);
    }

    #[test]
    fn a_bad_setting_is_explained_and_not_quoted() {
        for (setting, cause) in [
            ("secret", "KEY=VALUE"),
            ("secret=5%", "KEY=VALUE"),
            ("memory = 5%", "without spaces"),
            ("memory=secret", "as in memory=25%"),
            ("memory=1GiB", "as in memory=25%"),
            ("calls=0%", "above 0%"),
            ("queue=NaN%", "above 0%"),
            ("share=101%", "up to 100%"),
            ("weight=0", "from 1 to 100"),
            ("weight=2 weight=3", "another value for weight"),
        ] {
            let message = shares(&[&format!("a read TOKEN {setting}")]).unwrap_err();
            assert!(
                message.contains(cause) && !message.contains("secret"),
                "{message}"
            );
        }
    }
}
