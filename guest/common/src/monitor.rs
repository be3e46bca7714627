//! The session's GPUs, for NVML, ROCm's management libraries and `evenbeat status`.
//!
//! Programs ask those before they fork, so that they need not start HIP or CUDA. So a question
//! attaches to the session only until it is answered, and starts no thread. The client answers by itself.

use std::io::{self, ErrorKind, Read};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use evenbeat_core::codec;
use evenbeat_core::device::{DeviceInfo, GpuId, Vendor};
use evenbeat_core::monitor::{GpuStatus, Readings, Sensor};
use evenbeat_core::program::{Notice, Question, Request, VERSION};
use evenbeat_ipc::{Attachment, SESSION_VARIABLE};

use crate::runtime::Runtime;
use crate::status::{Error, Result};

/// How long a session's first readings are waited for, and how often they are asked for meanwhile.
const FIRST_READINGS: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
pub struct Gpu {
    pub id: GpuId,
    pub info: &'static DeviceInfo,
}

/// All of them, whatever variables choose among them. With no session it is [`Error::NoDevice`].
pub fn gpus() -> Result<Vec<Gpu>> {
    static INFOS: OnceLock<Vec<DeviceInfo>> = OnceLock::new();
    let infos = match INFOS.get() {
        Some(infos) => infos,
        None => {
            let (_, infos) = attach().ok_or(Error::NoDevice)?;
            INFOS.get_or_init(|| infos)
        }
    };
    Ok(GpuId::all(infos.len()).zip(infos).map(|(id, info)| Gpu { id, info }).collect())
}

/// The same, which fails too if they are another vendor's.
pub fn gpus_of(vendor: Vendor) -> Result<Vec<Gpu>> {
    gpus().ok().filter(|all| all.iter().all(|gpu| gpu.info.vendor == vendor)).ok_or(Error::NoDevice)
}

/// What a process of this machine was started as.
pub fn process_name(pid: u32) -> Option<String> {
    let words = std::fs::read(format!("/proc/{pid}/cmdline")).ok()?;
    let first = words.split(|&byte| byte == 0).next().filter(|word| !word.is_empty())?;
    Some(String::from_utf8_lossy(first).into_owned())
}

impl Gpu {
    /// It fails with [`Error::Unknown`] once the session has.
    pub fn status(self) -> Result<GpuStatus> {
        let ask = || {
            let (mut rings, _) = attach()?;
            let request = codec::encode(&Request::Status(Question(0), self.id));
            rings.producer.reserve(request.len(), None).ok()??.copy_from(&request[..]);
            rings.producer.commit(request.len());
            let Notice::Status(_, status) = next_notice(&mut rings)? else { return None };
            Some(status)
        };
        // Only on a process's own attachment is a question sure to follow its frees.
        let own = Runtime::attached().and_then(|rt| rt.process.status(self.id).ok());
        own.or_else(ask).ok_or(Error::Unknown)
    }

    pub fn used_bytes(self) -> Result<u64> {
        Ok(self.info.arena.len.saturating_sub(self.status()?.free_bytes))
    }

    /// Its latest readings. At a session's very start, it waits for the first.
    pub fn readings(self) -> Result<Readings> {
        let deadline = Instant::now() + FIRST_READINGS;
        loop {
            match self.status()?.readings {
                None if Instant::now() < deadline => std::thread::sleep(RETRY),
                readings => return Ok(readings.unwrap_or_default()),
            }
        }
    }

    /// One of those, or [`Error::NotSupported`].
    pub fn read(self, sensor: Sensor) -> Result<u32> {
        self.readings()?.get(sensor).ok_or(Error::NotSupported)
    }
}

fn attach() -> Option<(Attachment, Vec<DeviceInfo>)> {
    let mut rings = Attachment::connect(&std::env::var(SESSION_VARIABLE).ok()?).ok()?;
    let Notice::Attached(VERSION, session) = next_notice(&mut rings)? else { return None };
    Some((rings, session.gpus))
}

/// A client that is killed closes its socket and not its rings, so that is looked at between waits.
fn next_notice(rings: &mut Attachment) -> Option<Notice> {
    const WAIT: Duration = Duration::from_millis(100);
    rings.socket.set_nonblocking(true).ok()?;
    loop {
        if let Some(message) = rings.consumer.peek(Some(Instant::now() + WAIT)).ok()? {
            let notice = codec::decode(&message.to_vec()).ok();
            rings.consumer.pop();
            return notice;
        }
        let is_open = |error: io::Error| error.kind() == ErrorKind::WouldBlock;
        rings.socket.read(&mut [0]).is_err_and(is_open).then_some(())?;
    }
}
