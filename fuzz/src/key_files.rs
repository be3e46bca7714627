//! Key files, lists of keys, and public keys as they are given on a command line.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;

use evenbeat_runtime::identity::{PublicKey, SecretKey, load_allowed};
use rustix::fs::{MemfdFlags, Mode, fchmod, memfd_create};

/// The input is tried as each. An error must not quote a file, which may hold a secret.
pub fn check(input: &[u8]) -> bool {
    let public = String::from_utf8_lossy(input).parse::<PublicKey>();
    if let Ok(key) = public {
        assert_eq!(key.to_string().parse(), Ok(key));
    }
    let mut file = File::from(memfd_create("key", MemfdFlags::CLOEXEC).unwrap());
    fchmod(&file, Mode::RUSR).unwrap();
    file.write_all(input).unwrap();
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    let secret = SecretKey::load(path.as_ref());
    let listed = load_allowed(path.as_ref());
    for error in secret.as_ref().err().into_iter().chain(listed.as_ref().err()) {
        let is_digits = |word: &[u8]| word.iter().all(u8::is_ascii_hexdigit);
        assert!(!error.to_string().as_bytes().windows(8).any(is_digits), "{error}");
    }
    public.is_ok() || secret.is_ok()
}

/// One of each.
pub fn seeds() -> Vec<Vec<u8>> {
    let digits = "0123456789abcdef".repeat(4);
    let public = format!("evenbeat-public-1:{digits}");
    vec![format!("\u{feff}# {public}\r\nevenbeat-secret-1:{digits}\n").into(), public.into()]
}
