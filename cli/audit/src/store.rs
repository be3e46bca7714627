//! The file in which trials accumulate.
//!
//! After a line that gives the version come frames: the [`Setup`], and then a [`Batch`] for each
//! session. Frames are only ever appended, so a crash can cost no more than the last.

use std::fs::{File, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::trace::Batch;

/// The most bytes in a file.
pub const FILE_BYTES: u64 = 1 << 30;
/// The fewest and the most inputs of an audit.
pub const INPUTS: std::ops::RangeInclusive<usize> = 2..=16;
/// The longest window.
pub const LONGEST_WINDOW: Duration = Duration::from_secs(600);

const NAME: &str = "evenbeat-trials ";
const FIRST_LINE: &[u8] = b"evenbeat-trials 1\n";
/// A frame starts with its body's length and CRC-32, and the CRC-32 of those two.
const HEAD_BYTES: usize = 12;

/// All that trials must share to be compared. Their modes may differ.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Setup {
    /// The victim's name, or the program's command line.
    pub program: String,
    /// The name of each input.
    pub inputs: Vec<String>,
    /// A checksum of the program's file, and of the inputs that are files.
    pub files: u32,
    /// The GPU's name.
    pub gpu: String,
    /// What the times are worth.
    pub clock: Clock,
    /// Which cores each process had.
    pub cores: String,
    /// The schedule, in full.
    pub schedule: String,
    /// The length of a trial.
    pub window: Duration,
    /// The version of evenbeat.
    pub evenbeat: String,
}

/// Where a trial's times come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Clock {
    /// The simulator's model. No CPU takes any time.
    Virtual,
    /// Real clocks, with the simulator running in the worker's thread.
    RealWithSimulator,
    /// Real clocks and a real GPU.
    Real,
}

/// Why trials cannot be read or kept. The file is as it was.
#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    /// The system refused.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// Another audit has it open.
    #[error("another audit is using it")]
    Busy,
    /// It is some other file.
    #[error("it is not a file of trials")]
    Foreign,
    /// Its format is another.
    #[error("its format is not version 1, which is the one that this evenbeat reads")]
    Version,
    /// A frame is not as it was written.
    #[error("it is damaged after its first {0} bytes")]
    Damaged(usize),
    /// It has no room.
    #[error("a file of trials holds at most {} GiB", FILE_BYTES >> 30)]
    Full,
    /// It holds trials of something else.
    #[error("its trials had {0}; keep these in another file")]
    Differs(String),
}

/// Trials of one set-up, and the file that they are kept in if there is one.
#[derive(Default)]
pub struct Store {
    file: Option<File>,
    /// The bytes up to the end of the last whole frame.
    len: u64,
    setup: Option<Setup>,
    batches: Vec<Batch>,
}

impl Store {
    /// Reads a file, which is created if `adds` is set, and locks it until this is dropped.
    pub fn open(path: &Path, adds: bool) -> Result<Self, StoreError> {
        // The names of the inputs may be secrets.
        let mut file =
            File::options().read(true).write(adds).create(adds).mode(0o600).open(path)?;
        match if adds { file.try_lock() } else { file.try_lock_shared() } {
            Err(TryLockError::WouldBlock) => return Err(StoreError::Busy),
            locked => locked.map_err(io::Error::from)?,
        }
        let metadata = file.metadata()?;
        if !metadata.is_file() || metadata.len() > FILE_BYTES {
            return Err(StoreError::Foreign);
        }
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        let mut store = Self { file: Some(file), ..Self::default() };
        if !bytes.is_empty() {
            store.parse(&bytes)?;
        }
        Ok(store)
    }

    /// What its trials share, unless it is new.
    pub fn setup(&self) -> Option<&Setup> {
        self.setup.as_ref()
    }

    /// Its sessions, oldest first.
    pub fn batches(&self) -> &[Batch] {
        &self.batches
    }

    /// Fails unless trials of this set-up may be added.
    pub fn admit(&mut self, setup: &Setup) -> Result<(), StoreError> {
        if let Some(kept) = &self.setup {
            return kept.difference(setup).map_or(Ok(()), |what| Err(StoreError::Differs(what)));
        }
        self.write(&[FIRST_LINE, &frame(setup)?].concat())?;
        self.setup = Some(setup.clone());
        Ok(())
    }

    /// Adds trials of the set-up that was admitted. They are on the disk when this returns.
    pub fn add(&mut self, batch: Batch) -> Result<(), StoreError> {
        if !batch.rounds.is_empty() {
            self.write(&frame(&batch)?)?;
            self.batches.push(batch);
        }
        Ok(())
    }

    fn write(&mut self, bytes: &[u8]) -> Result<(), StoreError> {
        if self.len + bytes.len() as u64 > FILE_BYTES {
            return Err(StoreError::Full);
        }
        if let Some(file) = &self.file {
            // Drops the stump of a frame that an earlier audit did not finish.
            file.set_len(self.len)?;
            let written = file.write_all_at(bytes, self.len).and_then(|()| file.sync_data());
            // Part of the first line would make it another's file.
            written.inspect_err(|_| _ = file.set_len(self.len))?;
        }
        self.len += bytes.len() as u64;
        Ok(())
    }

    fn parse(&mut self, bytes: &[u8]) -> Result<(), StoreError> {
        if !bytes.starts_with(FIRST_LINE) {
            let is_ours = bytes.starts_with(NAME.as_bytes());
            return Err(if is_ours { StoreError::Version } else { StoreError::Foreign });
        }
        let mut at = FIRST_LINE.len();
        let sound = |setup: &Setup| {
            INPUTS.contains(&setup.inputs.len())
                && (Duration::from_micros(1)..=LONGEST_WINDOW).contains(&setup.window)
        };
        let Some(setup) = unframe(bytes, &mut at, sound)? else { return Ok(()) };
        let window = setup.window.as_nanos() as u64;
        let fits = |batch: &Batch| {
            batch.rounds.iter().all(|round| round.len() == setup.inputs.len())
                && batch
                    .trials()
                    .flat_map(|trial| &trial.observations)
                    .all(|seen| seen.time < window)
        };
        while let Some(batch) = unframe(bytes, &mut at, fits)? {
            self.batches.push(batch);
        }
        (self.setup, self.len) = (Some(setup), at as u64);
        Ok(())
    }
}

impl Setup {
    fn difference(&self, other: &Self) -> Option<String> {
        let Self { program, inputs, files, gpu, clock, cores, schedule, window, evenbeat } = self;
        let differences = [
            (*program != other.program, format!("the program {program:?}")),
            (*inputs != other.inputs, format!("the inputs {inputs:?}")),
            (*files != other.files, "other contents in the program's file or an input's".into()),
            (*clock != other.clock, clock.describe().into()),
            (*gpu != other.gpu, format!("the GPU {gpu:?}")),
            (*cores != other.cores, format!("the cores {cores:?}")),
            (*schedule != other.schedule, format!("the schedule {schedule:?}")),
            (*window != other.window, format!("a window of {window:?}")),
            (*evenbeat != other.evenbeat, format!("version {evenbeat:?} of evenbeat")),
        ];
        differences.into_iter().find_map(|(differs, what)| differs.then_some(what))
    }
}

impl Clock {
    pub(crate) fn describe(self) -> &'static str {
        match self {
            Self::Virtual => "virtual time",
            Self::RealWithSimulator => "real clocks and a simulated GPU",
            Self::Real => "real clocks",
        }
    }
}

fn frame(value: &impl Serialize) -> Result<Vec<u8>, StoreError> {
    let body = postcard::to_stdvec(value).map_err(io::Error::other)?;
    let len = u32::try_from(body.len()).map_err(|_| StoreError::Full)?;
    let head = [len, crc32fast::hash(&body)].map(u32::to_le_bytes).concat();
    Ok([&head[..], &crc32fast::hash(&head).to_le_bytes(), &body].concat())
}

/// Reads the frame at a place and moves past it. One that the file's end cuts short is none.
fn unframe<T: DeserializeOwned>(
    bytes: &[u8],
    at: &mut usize,
    is_sound: impl Fn(&T) -> bool,
) -> Result<Option<T>, StoreError> {
    let Some((head, rest)) = bytes[*at..].split_first_chunk::<HEAD_BYTES>() else {
        return Ok(None);
    };
    let [len, body_sum, head_sum] = bytemuck::cast::<_, [u32; 3]>(*head).map(u32::from_le);
    if crc32fast::hash(&head[..8]) != head_sum {
        return Err(StoreError::Damaged(*at));
    }
    let Some(body) = rest.get(..len as usize) else { return Ok(None) };
    let value = (crc32fast::hash(body) == body_sum).then(|| postcard::from_bytes(body).ok());
    let value = value.flatten().filter(is_sound).ok_or(StoreError::Damaged(*at))?;
    *at += HEAD_BYTES + body.len();
    Ok(Some(value))
}
