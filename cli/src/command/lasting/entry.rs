//! The user's folder of lasting sessions.
//!
//! A daemon holds a lock on `NAME.session` for as long as it lives, so one that is not locked was left
//! by a crash. `NAME.log` outlasts the session, and its last line says how that ended. Entries are made
//! and removed only under the lock of the whole folder.

use std::fmt;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use evenbeat_core::failure::printable;
use serde::{Deserialize, Serialize};

use super::spoken;

const LONGEST_NAME: usize = 64;
const ENTRY: &str = ".session";
const LOG: &str = ".log";
/// Starts a log's last line.
const ENDED: &str = "ended: ";
/// How long the log of a session that has ended is kept.
const LOG_LIFE: Duration = Duration::from_secs(7 * 86_400);

/// What a user calls a lasting session. It is safe as a file's name.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name(String);

/// Where a session's daemon is.
#[derive(Serialize, Deserialize)]
pub struct Place {
    /// Its socket for commands.
    pub address: String,
    pub pid: u32,
    /// Several machines may share a home folder.
    pub machine: String,
}

/// A daemon's hold on a name. Dropping it frees the name.
pub struct Entry {
    name: Name,
    folder: Folder,
    _locked: File,
}

struct Folder(PathBuf);

impl FromStr for Name {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_plain = text.bytes().all(|it| it.is_ascii_alphanumeric() || b"._-".contains(&it));
        let starts_well = text.starts_with(|first| !".-".contains(first));
        (is_plain && starts_well && text.len() <= LONGEST_NAME).then(|| Self(text.into())).ok_or(
            format!(
                "a session's name has 1 to {LONGEST_NAME} letters, digits, `.`, `_` or `-`, and does \
                 not start with `.` or `-`"
            ),
        )
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Those of the sessions that have a daemon, in order.
pub fn names() -> Result<Vec<Name>> {
    let folder = Folder::of_user()?;
    if !folder.0.exists() {
        return Ok(Vec::new());
    }
    let _lock = folder.lock()?;
    folder.sweep().with_context(|| folder.0.display().to_string())
}

impl Place {
    /// It fails if there is no such session, and then says what became of the last.
    pub fn of(name: &Name) -> Result<Self> {
        let folder = Folder::of_user()?;
        if folder.0.exists() {
            let _lock = folder.lock()?;
            if let Some(place) = folder.find(name)? {
                return Ok(place);
            }
        }
        let last = folder.last_words(name).unwrap_or_default();
        bail!("there is no session named `{name}`{last}; start one with `evenbeat up {name}`")
    }

    pub fn here(address: String) -> Self {
        let machine = rustix::system::uname().nodename().to_string_lossy().into();
        Self { address, pid: std::process::id(), machine }
    }
}

impl Entry {
    /// Takes a name, and gives its log, emptied. If another daemon has the name, it gives that's place.
    pub fn claim(name: &Name, place: &Place) -> Result<Result<(Self, File), Place>> {
        let folder = Folder::of_user()?;
        let advice = format!("cannot use {}; set XDG_STATE_HOME to another", folder.0.display());
        DirBuilder::new().recursive(true).mode(0o700).create(&folder.0).context(advice.clone())?;
        let lock = folder.lock()?;
        let take = || {
            folder.sweep()?;
            if let Some(other) = folder.find(name)? {
                return Ok(Err(other));
            }
            let log = private().append(true).open(folder.path(name, LOG))?;
            log.set_len(0)?;
            let mut locked = private().open(folder.path(name, ENTRY))?;
            locked.try_lock()?;
            locked.write_all(&serde_json::to_vec(place)?)?;
            io::Result::Ok(Ok((locked, log)))
        };
        let taken = take().context(advice)?;
        drop(lock);
        Ok(taken.map(|(_locked, log)| (Self { name: name.clone(), folder, _locked }, log)))
    }

    pub fn log_path(&self) -> PathBuf {
        self.folder.path(&self.name, LOG)
    }

    /// Frees the name, and leaves word of how the session ended.
    pub fn release(self, how: &str) {
        self.folder.leave_word(&self.name, how);
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let _lock = self.folder.lock();
        let _ = fs::remove_file(self.folder.path(&self.name, ENTRY));
    }
}

impl Folder {
    /// It is not the runtime folder, which some shells lack and a logout removes.
    fn of_user() -> Result<Self> {
        let chosen = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from);
        let state = chosen.filter(|path| path.is_absolute());
        let state = state.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
        Ok(Self(
            state.context("there is no home folder; set XDG_STATE_HOME")?.join("evenbeat/sessions"),
        ))
    }

    fn path(&self, name: &Name, kind: &str) -> PathBuf {
        self.0.join(format!("{name}{kind}"))
    }

    fn lock(&self) -> Result<File> {
        let lock = || {
            let folder = self.0.metadata()?;
            ensure!(folder.uid() == rustix::process::geteuid().as_raw(), "it is another user's");
            ensure!(folder.mode() & 0o022 == 0, "others may write to it; run `chmod go-w` on it");
            let file = private().open(self.0.join("lock"))?;
            file.lock()?;
            Ok(file)
        };
        lock().with_context(|| format!("the folder of sessions, {}", self.0.display()))
    }

    /// Removes the entry if its daemon has gone.
    fn find(&self, name: &Name) -> io::Result<Option<Place>> {
        let path = self.path(name, ENTRY);
        let file = match private().create(false).open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => file?,
        };
        match file.try_lock() {
            Ok(()) => {
                self.leave_word(name, "ended when its process was killed or its machine stopped");
                fs::remove_file(path).map(|()| None)
            }
            Err(TryLockError::WouldBlock) => Ok(Some(serde_json::from_reader(file)?)),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    /// Removes stale entries and old logs. Gives the names that are in use.
    fn sweep(&self) -> io::Result<Vec<Name>> {
        let files =
            fs::read_dir(&self.0)?.flatten().filter_map(|it| it.file_name().into_string().ok());
        let files: Vec<_> = files.collect();
        let with = |kind| files.iter().filter_map(move |it| it.strip_suffix(kind)?.parse().ok());
        let mut names = Vec::new();
        for name in with(ENTRY) {
            names.extend(self.find(&name)?.map(|_| name));
        }
        for name in with(LOG).filter(|name| !names.contains(name)) {
            if self.log_age(&name).is_some_and(|age| age > LOG_LIFE) {
                let _ = fs::remove_file(self.path(&name, LOG));
            }
        }
        names.sort();
        Ok(names)
    }

    fn leave_word(&self, name: &Name, how: &str) {
        let log = private().append(true).open(self.path(name, LOG));
        let _ = log.and_then(|mut log| log.write_all(format!("{ENDED}{how}\n").as_bytes()));
    }

    fn last_words(&self, name: &Name) -> Option<String> {
        let log = fs::read_to_string(self.path(name, LOG)).ok()?;
        let how = printable(log.lines().last()?.strip_prefix(ENDED)?);
        Some(format!(": the last {how} (noted {} ago)", spoken(self.log_age(name)?)))
    }

    fn log_age(&self, name: &Name) -> Option<Duration> {
        let written = self.path(name, LOG).metadata().ok()?.modified().ok()?;
        Some(written.elapsed().unwrap_or_default())
    }
}

/// Over NFS, only a file that is open for writing can be locked.
fn private() -> fs::OpenOptions {
    let mut options = File::options();
    options.read(true).write(true).create(true).mode(0o600);
    options
}
