//! Writing a file whole or not at all, as on a full disk.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// Writes a file that must not exist yet. If that fails, none is left.
pub fn create_whole(path: &Path, mode: u32, bytes: &[u8]) -> io::Result<()> {
    let mut file = File::options().write(true).create_new(true).mode(mode).open(path)?;
    let written = file.write_all(bytes).and_then(|()| file.sync_all());
    written.inspect_err(|_| _ = fs::remove_file(path))
}

/// Writes a file that may exist. If that fails, it is as it was, unless it is a pipe or a device, or
/// its folder takes no new file.
pub fn replace_whole(path: &Path, bytes: &[u8]) -> io::Result<()> {
    if !path.is_symlink() && !path.exists() {
        return create_whole(path, 0o666, bytes);
    }
    let Some(real) = path.canonicalize().ok().filter(|real| real.is_file()) else {
        return fs::write(path, bytes);
    };
    let draft = real.with_file_name(format!(".evenbeat-{}", hex::encode(crate::random::<8>())));
    let permissions = real.metadata()?.permissions();
    match create_whole(&draft, 0o600, bytes) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => fs::write(path, bytes),
        Err(error) => Err(error),
        Ok(()) => fs::set_permissions(&draft, permissions)
            .and_then(|()| fs::rename(&draft, &real))
            .or_else(|_| fs::remove_file(&draft).and_then(|()| fs::write(path, bytes))),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn a_replaced_file_keeps_its_mode_and_the_link_that_leads_to_it() {
        let folder = tempfile::tempdir().unwrap();
        let real = folder.path().join("real");
        let link = folder.path().join("link");
        create_whole(&real, 0o400, b"old and longer").unwrap();
        symlink(&real, &link).unwrap();
        replace_whole(&link, b"new").unwrap();
        assert_eq!(fs::read(&real).unwrap(), b"new");
        assert_eq!(real.metadata().unwrap().permissions().mode() & 0o777, 0o400);
        assert!(link.is_symlink() && folder.path().read_dir().unwrap().count() == 2);
    }
}
