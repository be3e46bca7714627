//! The long-term keys by which a client and a server know each other, and their files.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use evenbeat_core::device::Key;
use evenbeat_core::keys::Cipher;
use evenbeat_core::store::StoreSecret;
use zeroize::Zeroizing;

use crate::cipher::{HostCipher, random};
use crate::text::{UTF16, is_utf16, read_trusted_text};

/// The digit in each prefix is the format's version.
const PUBLIC_PREFIX: &str = "evenbeat-public-1:";
const SECRET_PREFIX: &str = "evenbeat-secret-1:";
const FILE_BYTES: u64 = 4096;

/// The public half of an Ed25519 key, written `evenbeat-public-1:` and 64 hexadecimal digits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct PublicKey(pub(crate) [u8; 32]);

/// The secret half of an Ed25519 key.
#[derive(Clone, Debug)]
pub struct SecretKey(Key);

/// Why a file of keys could not be read or written.
#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct KeyFileError {
    path: PathBuf,
    problem: FileProblem,
}

/// Why some text is not the key that was expected. No message quotes the text, which may be secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ParseKeyError {
    /// It is the secret half.
    #[error("this is a secret key, and a public one is needed")]
    Secret,
    /// It is the public half.
    #[error("this is a public key, and a secret one is needed")]
    Public,
    /// It is in a later version of the format.
    #[error("this is format version {0}, and this evenbeat reads 1")]
    Version(u8),
    /// It is no key at all. This has the prefix that it should start with.
    #[error("expected `{0}` and 64 hexadecimal digits")]
    Malformed(&'static str),
}

#[derive(Debug, thiserror::Error)]
enum FileProblem {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("other users have access to this key; run `chmod 600` on it")]
    NotPrivate,
    #[error("it exists, and a key is never overwritten")]
    Exists,
    #[error("{UTF16}")]
    Utf16,
    #[error("not a key file, which is a few lines of UTF-8 text")]
    NotText,
    #[error("it holds no key; make one with `evenbeat keygen`")]
    Empty,
    #[error("line {0}: a key file holds one key and nothing else")]
    ExtraLine(usize),
    #[error("line {0}: each key needs a line of its own")]
    SharedLine(usize),
    #[error("line {0}: {1}")]
    BadKey(usize, ParseKeyError),
}

impl SecretKey {
    /// Makes a new key.
    pub fn generate() -> Self {
        Self(Key(random()))
    }

    /// Its public half.
    pub fn public(&self) -> PublicKey {
        PublicKey(
            self.pair().public_key().as_ref().try_into().expect("an Ed25519 key has 32 bytes"),
        )
    }

    /// Reads a key file, which only its owner may have access to.
    pub fn load(path: &Path) -> Result<Self, KeyFileError> {
        let fail = |problem| KeyFileError { path: path.into(), problem };
        let file = File::open(path).map_err(|error| fail(FileProblem::Io(error)))?;
        let mut bytes = Zeroizing::new(Vec::with_capacity(FILE_BYTES as usize + 1));
        let metadata =
            (&file).take(FILE_BYTES + 1).read_to_end(&mut bytes).and_then(|_| file.metadata());
        let metadata = metadata.map_err(|error| fail(FileProblem::Io(error)))?;
        let key = Self::parse(&bytes).map_err(fail)?;
        if metadata.is_file() && metadata.mode() & 0o077 != 0 {
            return Err(fail(FileProblem::NotPrivate));
        }
        Ok(key)
    }

    /// Writes a new key file, with mode 0600. It never overwrites one, nor leaves part of one.
    pub fn save(&self, path: &Path) -> Result<(), KeyFileError> {
        let secret = Zeroizing::new(hex::encode(self.0.0));
        let text = Zeroizing::new(format!("# {}\n{SECRET_PREFIX}{}\n", self.public(), *secret));
        crate::create_whole(path, 0o600, text.as_bytes()).map_err(|error| {
            let problem = match error.kind() {
                io::ErrorKind::AlreadyExists => FileProblem::Exists,
                _ => FileProblem::Io(error),
            };
            KeyFileError { path: path.into(), problem }
        })
    }

    /// Another key, which follows from this one and a name, and tells nothing of this one.
    #[must_use]
    pub fn for_name(&self, name: &str) -> Self {
        Self(HostCipher::derive(&self.0, format!("evenbeat key 1 {name}").as_bytes()))
    }

    /// The secret of this client's stores on a server.
    pub(crate) fn store_secret(&self, server: PublicKey) -> StoreSecret {
        StoreSecret::new::<HostCipher>(&self.0, &server.0)
    }

    pub(crate) fn pair(&self) -> Ed25519KeyPair {
        Ed25519KeyPair::from_seed_unchecked(&self.0.0).expect("any 32 bytes are a seed")
    }

    /// No message quotes the file, which may hold a secret in some other form.
    fn parse(bytes: &[u8]) -> Result<Self, FileProblem> {
        if is_utf16(bytes) {
            return Err(FileProblem::Utf16);
        }
        let text = str::from_utf8(bytes).ok().filter(|text| text.len() as u64 <= FILE_BYTES);
        let mut lines = entries(text.ok_or(FileProblem::NotText)?);
        let (line, number) = lines.next().ok_or(FileProblem::Empty)?;
        if let Some((_, number)) = lines.next() {
            return Err(FileProblem::ExtraLine(number));
        }
        if line.starts_with(PUBLIC_PREFIX) {
            return Err(FileProblem::BadKey(number, ParseKeyError::Public));
        }
        decode(line, SECRET_PREFIX)
            .map(Self)
            .map_err(|problem| FileProblem::BadKey(number, problem))
    }
}

/// Reads a file of public keys. Each starts a line, and what follows it after a space is a comment.
pub fn load_allowed(path: &Path) -> Result<Vec<PublicKey>, KeyFileError> {
    let text = read_trusted_text(path).map_err(FileProblem::Io);
    let keys = text.and_then(|text| parse_allowed(&text));
    keys.map_err(|problem| KeyFileError { path: path.into(), problem })
}

impl FromStr for PublicKey {
    type Err = ParseKeyError;

    fn from_str(text: &str) -> Result<Self, ParseKeyError> {
        if text.contains(SECRET_PREFIX) {
            return Err(ParseKeyError::Secret);
        }
        decode(text.trim(), PUBLIC_PREFIX).map(|key| Self(key.0))
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PUBLIC_PREFIX}{}", hex::encode(self.0))
    }
}

impl fmt::Debug for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

fn parse_allowed(text: &str) -> Result<Vec<PublicKey>, FileProblem> {
    let key = |(line, number): (&str, usize)| {
        let (key, comment) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
        if comment.contains(PUBLIC_PREFIX) {
            return Err(FileProblem::SharedLine(number));
        }
        key.parse().map_err(|problem| FileProblem::BadKey(number, problem))
    };
    entries(text).map(key).collect()
}

/// The lines that are neither blank nor comments, with their numbers. Files that were joined have
/// a byte order mark at the start of each.
fn entries(text: &str) -> impl Iterator<Item = (&str, usize)> {
    let lines = text.lines().flat_map(|line| line.split('\r'));
    let lines = lines.map(|line| line.trim_start_matches('\u{feff}').trim()).zip(1..);
    lines.filter(|(line, _)| !line.is_empty() && !line.starts_with('#'))
}

fn decode(text: &str, prefix: &'static str) -> Result<Key, ParseKeyError> {
    let version =
        text.strip_prefix(prefix.trim_end_matches("1:")).and_then(|rest| rest.split_once(':'));
    if let Some(version @ 2..) = version.and_then(|(version, _)| version.parse::<u8>().ok()) {
        return Err(ParseKeyError::Version(version));
    }
    let mut key = Key([0; 32]);
    let decoded =
        text.strip_prefix(prefix).and_then(|digits| hex::decode_to_slice(digits, &mut key.0).ok());
    decoded.map(|()| key).ok_or(ParseKeyError::Malformed(prefix))
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    /// Version 1 of the format, with the first key of RFC 8032.
    const FILE: &str = "# a comment\nevenbeat-secret-1:9d61b19deffd5a60ba844af492ec2cc44449c5697b326919703bac031cae7f60\n";
    const PUBLIC: &str =
        "evenbeat-public-1:d75a980182b10ab7d54bfed3c964073a0ee172f3daa62325af021a68f707511a";

    #[test]
    fn version_1_reads_however_it_was_saved() {
        for text in [FILE.into(), format!("\u{feff}{}", FILE.replace('\n', " \r\n\r\n"))] {
            assert_eq!(
                SecretKey::parse(text.as_bytes()).unwrap().public(),
                PUBLIC.parse().unwrap()
            );
        }
        assert!(
            SecretKey::parse(PUBLIC.as_bytes())
                .unwrap_err()
                .to_string()
                .contains("this is a public key")
        );
        let error = SecretKey::parse(&FILE.as_bytes()[..FILE.len() - 3]).unwrap_err().to_string();
        assert!(error.starts_with("line 2: expected") && !error.contains("9d61"), "{error}");
    }

    #[test]
    fn version_1_of_a_list_reads_however_it_was_saved() {
        let list = include_str!("../../tests/fixtures/allowed-1");
        for text in [list.into(), list.replace('\n', " \r\n\r\n\u{feff}\t")] {
            let keys = parse_allowed(&text).unwrap();
            assert_eq!((keys.len(), keys[0].to_string()), (2, PUBLIC.into()));
        }
        for (text, words) in [
            (FILE.into(), "line 2: this is a secret key"),
            (format!("\n\n{PUBLIC} {PUBLIC}"), "line 3: each key needs a line"),
            (format!("{PUBLIC}0"), "line 1: expected"),
            (PUBLIC.replace("-1:", "-2:"), "line 1: this is format version 2"),
        ] {
            let error = parse_allowed(&text).unwrap_err().to_string();
            assert!(error.starts_with(words) && !error.contains("9d61"), "{error}");
        }
    }

    #[test]
    fn files_are_private_and_never_overwritten() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("key");
        let key = SecretKey::generate();
        key.save(&path).unwrap();
        assert!(
            SecretKey::generate()
                .save(&path)
                .unwrap_err()
                .to_string()
                .contains("never overwritten")
        );
        assert_eq!(SecretKey::load(&path).unwrap().public(), key.public());
        fs::set_permissions(&path, Permissions::from_mode(0o640)).unwrap();
        assert!(SecretKey::load(&path).unwrap_err().to_string().contains("chmod 600"));
    }
}
