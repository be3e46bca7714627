//! One store's files, under a lock that sessions share to read and take turns at to write.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use evenbeat_core::store::{Disk, MANIFEST};
use evenbeat_ipc::ulimit::with_file_size;

/// How long another session's turn is waited for.
const LOCK_TIME: Duration = Duration::from_secs(60);
const LOCK_PAUSE: Duration = Duration::from_millis(10);
/// A store that takes longer to read is left unused, so that the handshake does not time out.
const READ_TIME: Duration = Duration::from_secs(150);
const DRAFT: &str = "draft";

/// A store that this process has locked.
///
/// Nothing is flushed to the disk, which would add seconds to a session. If the machine loses power
/// just after one, the store may fail to verify, and then starts again.
pub struct Folder {
    path: PathBuf,
    /// `None` if there is no folder, and none can be made.
    _lock: Option<File>,
    opened: Instant,
}

struct Reader(File, Instant);

/// A file, and the size that it will have.
struct Writer(File, u64);

impl Folder {
    /// Makes the folder if it can, and waits for any writer.
    pub fn for_reading(path: &Path) -> io::Result<Self> {
        let _ = make(path);
        let lock = match File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            folder => Some(lock(folder?, File::try_lock_shared, LOCK_TIME, &|| {})?),
        };
        // The stores that have gone longest without a session are the first to make room.
        let _ = lock.as_ref().map(|folder| folder.set_modified(SystemTime::now()));
        Ok(Self { path: path.into(), _lock: lock, opened: Instant::now() })
    }

    /// Makes the folder, and waits for all others. It calls `on_wait` meanwhile.
    pub fn for_writing(path: &Path, on_wait: &dyn Fn()) -> io::Result<Self> {
        make(path)?;
        Self::exclusive(path, LOCK_TIME, on_wait)
    }

    /// Removes a store, unless it stays in use for so long.
    pub(super) fn remove(path: &Path, patience: Duration) -> io::Result<()> {
        let folder = Self::exclusive(path, patience, &|| {})?;
        // With this gone, the store is empty whatever else is left.
        match fs::remove_file(path.join(MANIFEST)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => folder.sweep(&[]),
        }
        fs::remove_dir(path)
    }

    fn exclusive(path: &Path, patience: Duration, on_wait: &dyn Fn()) -> io::Result<Self> {
        let lock = lock(File::open(path)?, File::try_lock, patience, on_wait)?;
        Ok(Self { path: path.into(), _lock: Some(lock), opened: Instant::now() })
    }
}

impl Disk for Folder {
    fn is_writable(&self) -> bool {
        rustix::fs::access(&self.path, rustix::fs::Access::WRITE_OK).is_ok()
    }

    fn read(&self, name: &str) -> io::Result<(u64, Box<dyn Read + '_>)> {
        // Opening a pipe would wait for a writer.
        let file =
            File::options().read(true).custom_flags(libc::O_NONBLOCK).open(self.path.join(name))?;
        Ok((file.metadata()?.len(), Box::new(Reader(file, self.opened + READ_TIME))))
    }

    fn create(&self, name: &str, len: u64) -> io::Result<Box<dyn Write + '_>> {
        let path = self.path.join(name);
        let file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
        Ok(Box::new(Writer(file, len)))
    }

    fn commit(&self, manifest: &[u8]) -> io::Result<()> {
        self.create(DRAFT, manifest.len() as u64)?.write_all(manifest)?;
        fs::rename(self.path.join(DRAFT), self.path.join(MANIFEST))
    }

    fn sweep(&self, packs: &[String]) {
        for entry in fs::read_dir(&self.path).into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            if name == DRAFT || name.starts_with("pack-") && !packs.contains(&name) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}

impl Read for Reader {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if Instant::now() < self.1 {
            self.0.read(into)
        } else {
            Err(io::ErrorKind::TimedOut.into())
        }
    }
}

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        with_file_size(self.1, || self.0.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Makes a folder and those above it, for their owner alone.
pub(super) fn make(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// The lock goes with the process, however that ends.
fn lock(
    folder: File,
    attempt: fn(&File) -> Result<(), TryLockError>,
    patience: Duration,
    on_wait: &dyn Fn(),
) -> io::Result<File> {
    let deadline = Instant::now() + patience;
    loop {
        match attempt(&folder) {
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => on_wait(),
            Err(TryLockError::WouldBlock) => {
                return Err(io::Error::new(io::ErrorKind::WouldBlock, "a session is using it"));
            }
            // Some network file systems lock no folder. Two writers may then damage a store, and
            // that is found when it is next read.
            Ok(()) | Err(TryLockError::Error(_)) => return Ok(folder),
        }
        std::thread::sleep(LOCK_PAUSE);
    }
}
