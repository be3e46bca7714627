//! Two namespaces, and the thread that carries packets between them. It needs no `netem`.

use std::fmt;
use std::fs::File;
use std::io::{Read, Write};
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, poll};

use crate::emulator::Emulator;
use crate::namespace::Namespace;
use crate::packet::Packet;

/// These are set aside for documentation (RFC 5737), and neither namespace has any other route.
pub const CLIENT: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
pub const SERVER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);

/// The packets that are read from one device before the others get their turn.
const BATCH: usize = 64;
/// How soon the thread notices that the link has been dropped.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

/// Dropping it ends the thread, and the namespaces once their processes have ended.
pub struct Link {
    pub client: Namespace,
    pub server: Namespace,
    emulator: Arc<Mutex<Emulator>>,
}

impl Link {
    /// The settings are those of [`crate::conditions::change`].
    pub fn new(settings: &str, seed: u64) -> Result<Self> {
        let mut emulator = Emulator::new(seed);
        emulator.change(settings)?;
        let emulator = Arc::new(Mutex::new(emulator));
        let (client, client_device) = Namespace::new(CLIENT)?;
        let (server, server_device) = Namespace::new(SERVER)?;
        let shared = Arc::downgrade(&emulator);
        std::thread::spawn(move || forward(&shared, &[client_device, server_device]));
        Ok(Self { client, server, emulator })
    }

    /// Packets wait while this is held.
    pub fn emulator(&self) -> MutexGuard<'_, Emulator> {
        self.emulator.lock().expect("the emulator panicked")
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let emulator = self.emulator();
        for (direction, (name, counters)) in
            ["up", "down"].iter().zip(emulator.counters()).enumerate()
        {
            let rates: Vec<_> = emulator
                .rates(direction)
                .iter()
                .map(|rate| format!("{:.1}", rate.0 as f64 / 1e6))
                .collect();
            writeln!(f, "{name}: {counters:?}\n{name}, Mb/s in each second: {}", rates.join(" "))?;
        }
        Ok(())
    }
}

/// Each direction's packets come from the device of the same index.
fn forward(emulator: &Weak<Mutex<Emulator>>, devices: &[File; 2]) {
    let start = Instant::now();
    let mut buffer = [0; 2048];
    let mut ready = devices.each_ref().map(|device| PollFd::new(device, PollFlags::IN));
    while let Some(emulator) = emulator.upgrade() {
        let Ok(mut emulator) = emulator.lock() else { return };
        for (direction, mut device) in devices.iter().enumerate() {
            for _ in 0..if ready[direction].revents().is_empty() { 0 } else { BATCH } {
                let Ok(len) = device.read(&mut buffer) else { break };
                if let Some(packet) = Packet::new(&buffer[..len]) {
                    emulator.send(direction, packet, start.elapsed());
                }
            }
            while let Some(packet) = emulator.receive(direction, start.elapsed()) {
                (&devices[1 - direction])
                    .write_all(packet.bytes())
                    .expect("a device refused a packet");
            }
        }
        let wait =
            emulator.next_arrival().map_or(LONGEST_SLEEP, |at| at.saturating_sub(start.elapsed()));
        drop(emulator);
        // A signal only ends the sleep early.
        let _ = poll(&mut ready, wait.min(LONGEST_SLEEP).try_into().ok().as_ref());
    }
}
