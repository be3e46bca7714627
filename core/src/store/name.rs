//! The name under which a server keeps uploads.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::code::CodeStore;
use super::entry::Kind;

const LONGEST: usize = 64;

/// What a user gives to `--keep`. It is public, and safe as a part of a file's name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct KeepName(String);

/// Why some text is no [`KeepName`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a name to keep uploads under has 1 to {LONGEST} letters, digits, `.`, `_` or `-`")]
pub struct BadName;

impl KeepName {
    /// What the store of one GPU is called. `gpu` counts within the session's GPUs on that server.
    pub fn store(&self, gpu: u8) -> String {
        format!("keep-{self}@{gpu}")
    }

    /// The stores that a session has on a server with so many of its GPUs, with their names.
    pub fn stores(keep: Option<&Self>, gpus: u8) -> impl Iterator<Item = (Kind, String)> {
        let kept = (0..gpus).filter_map(move |gpu| Some((Kind::Uploads, keep?.store(gpu))));
        [(Kind::Code, CodeStore::NAME.into())].into_iter().chain(kept)
    }

    /// The inverse of [`store`](Self::store).
    pub fn of_store(store: &str) -> Option<(Self, u8)> {
        let (name, gpu) = store.strip_prefix("keep-")?.split_once('@')?;
        Some((name.parse().ok()?, gpu.parse().ok()?))
    }
}

impl TryFrom<String> for KeepName {
    type Error = BadName;

    fn try_from(text: String) -> Result<Self, BadName> {
        let is_plain = text.bytes().all(|it| it.is_ascii_alphanumeric() || b"._-".contains(&it));
        (is_plain && (1..=LONGEST).contains(&text.len())).then_some(Self(text)).ok_or(BadName)
    }
}

impl FromStr for KeepName {
    type Err = BadName;

    fn from_str(text: &str) -> Result<Self, BadName> {
        text.to_owned().try_into()
    }
}

impl fmt::Display for KeepName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec::{decode, encode};

    #[test]
    fn a_peer_cannot_name_a_path() {
        for text in ["", "../x", "a/b", "a@1", "a\0", "é", &"a".repeat(LONGEST + 1)] {
            assert!(decode::<KeepName>(&encode(&text)).is_err(), "{text:?}");
        }
        let name: KeepName = decode(&encode(&"gpt-2.1_b")).unwrap();
        assert_eq!(KeepName::of_store(&name.store(3)), Some((name, 3)));
    }
}
