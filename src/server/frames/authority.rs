//! Replaces the `:authority` values that h2 would refuse. The server never reads the authority.
//!
//! A replacement is as long as the decoded original, and is indexed as the original was. So h2's
//! dynamic table has the same entry sizes and evictions as the client's, and no other field changes.

use http::uri::Authority;

use super::hpack::{FieldReader, Malformed, write_string};

#[derive(Default)]
pub(super) struct AuthorityRepair(FieldReader);

impl AuthorityRepair {
    /// Must be called for each of a connection's header blocks, in order. Returns new HPACK bytes
    /// if the block needs repair.
    pub(super) fn apply(&mut self, block: &[u8]) -> Result<Option<Vec<u8>>, Malformed> {
        let mut repaired = Vec::new();
        let mut copied = 0;
        self.0.find_authorities(block, |span, value| {
            if Authority::try_from(value).is_err() {
                repaired.extend_from_slice(&block[copied..span.start]);
                write_string(&host_name_like(value), &mut repaired);
                copied = span.end;
            }
        })?;
        if repaired.is_empty() {
            return Ok(None);
        }
        repaired.extend_from_slice(&block[copied..]);
        Ok(Some(repaired))
    }
}

fn host_name_like(value: &[u8]) -> Vec<u8> {
    let replace = |&byte: &u8| match byte.is_ascii_alphanumeric() {
        true => byte,
        false => b'-',
    };
    value.iter().map(replace).collect()
}
