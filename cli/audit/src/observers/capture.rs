//! The wire observer, where the kernel's packet times can be had: it sees every datagram, segment and
//! acknowledgement of the audit's own server, and adds no jitter.

use std::io;
use std::net::SocketAddrV4;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, SystemTime};

use crate::trace::Channel;
use evenbeat_core::device::Direction;

use super::packets::Packets;
use super::recorder::{Recorder, now};

const DRAIN_EVERY: Duration = Duration::from_millis(10);
/// Two readings of the clocks' difference are further apart only if the time of day was set.
const STEP: Duration = Duration::from_micros(50);
const UDP_HEADER_BYTES: usize = 8;

/// A running capture. Dropping it completes the file.
pub struct Capture {
    stop: Sender<()>,
    thread: Option<JoinHandle<()>>,
}

/// Tells the packets of a server's connections apart. All its datagrams count as one more.
struct Connections {
    server: u16,
    /// In the order of their first packets: the client's port, and when data last went each way.
    known: Vec<(u16, [Duration; 2])>,
}

impl Capture {
    /// Records the packets of a server of this process's, on loopback, in a new file.
    pub fn start(server: SocketAddrV4, path: &Path) -> io::Result<Self> {
        let mut packets = Packets::open()?;
        let recorder = Recorder::create(path)?;
        packets.watch(server)?;
        let (stop, stopped) = mpsc::channel();
        let mut connections = Connections { server: server.port(), known: Vec::new() };
        let mut epoch = read_epoch();
        let record = move || {
            let mut goes_on = true;
            while goes_on {
                goes_on = stopped.recv_timeout(DRAIN_EVERY) == Err(RecvTimeoutError::Timeout);
                epoch =
                    Some(read_epoch()).filter(|new| new.abs_diff(epoch) > STEP).unwrap_or(epoch);
                packets.drain(|time, len, head| {
                    let time = time.saturating_sub(epoch);
                    if let Some((channel, bytes, took)) = connections.see(time, len, head) {
                        recorder.handle().note(time, channel, bytes, took);
                    }
                });
            }
            if !matches!(packets.dropped(), Ok(0)) {
                recorder.handle().invalidate();
            }
        };
        let thread = std::thread::Builder::new().name("capture".into()).spawn(record)?;
        Ok(Self { stop, thread: Some(thread) })
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        let _ = self.stop.send(());
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Connections {
    /// A packet's channel and its bytes of data. An acknowledgement took as long as it came after
    /// the latest data the other way.
    fn see(
        &mut self,
        time: Duration,
        len: usize,
        head: &[u8],
    ) -> Option<(Channel, usize, Duration)> {
        let ip_bytes = usize::from(head.first()? & 15) * 4;
        let header = head.get(ip_bytes..)?;
        let ports: &[u8; 4] = header.first_chunk()?;
        let [from, to] = [0, 2].map(|at| u16::from_be_bytes([ports[at], ports[at + 1]]));
        let (direction, client) =
            if to == self.server { (Direction::Up, from) } else { (Direction::Down, to) };
        if i32::from(*head.get(9)?) == libc::IPPROTO_UDP {
            // Loopback shows datagrams that were sent in one call whole, under one header.
            let bytes = len.checked_sub(ip_bytes + UDP_HEADER_BYTES)?;
            return Some((Channel::Datagrams(direction), bytes, Duration::ZERO));
        }
        let bytes = len.checked_sub(ip_bytes + usize::from(header.get(12)? >> 4) * 4)?;
        let number = self.known.iter().position(|known| known.0 == client).unwrap_or_else(|| {
            self.known.push((client, [time; 2]));
            self.known.len() - 1
        });
        let latest = &mut self.known[number].1;
        let way = direction as usize;
        let number = u8::try_from(number).ok()?;
        if bytes == 0 {
            return Some((
                Channel::Ack(number, direction),
                0,
                time.saturating_sub(latest[1 - way]),
            ));
        }
        latest[way] = time;
        Some((Channel::Wire(number, direction), bytes, Duration::ZERO))
    }
}

/// The time of day at which [`now`] was zero. Packets have the time of day.
fn read_epoch() -> Duration {
    let read = |_| {
        let before = now();
        let day = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        (now() - before, day.saturating_sub(before))
    };
    // The quickest reading was not interrupted.
    (0..4).map(read).min().unwrap_or_default().1
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
    use std::os::fd::AsRawFd;

    use super::super::recorder;
    use super::*;

    #[test]
    fn it_sees_each_byte_of_its_own_port_once_and_nothing_of_another() {
        if let Err(error) = Packets::open() {
            return eprintln!("skipped, since there is no packet socket: {error}");
        }
        let [ours, other] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let SocketAddr::V4(address) = ours.local_addr().unwrap() else { unreachable!() };
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("wire");
        let capture = Capture::start(address, &path).unwrap();
        let start = now();
        for (listener, up, down) in [(&ours, 300, 20), (&other, 7, 7), (&ours, 5, 1000)] {
            let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            let mut server = listener.accept().unwrap().0;
            client.write_all(&vec![0; up]).unwrap();
            server.read_exact(&mut vec![0; up]).unwrap();
            server.write_all(&vec![0; down]).unwrap();
            client.read_exact(&mut vec![0; down]).unwrap();
        }
        drop(capture);
        let seen = recorder::read(&path).unwrap();
        let span = start - STEP..now() + STEP;
        assert!(seen.iter().all(|seen| span.contains(&Duration::from_nanos(seen.time))));
        let (data, acks): (Vec<_>, Vec<_>) =
            seen.iter().map(|seen| (seen.channel, seen.bytes)).partition(|seen| seen.1 > 0);
        let up = Direction::Up;
        let down = Direction::Down;
        let sent = [(0, up, 300), (0, down, 20), (1, up, 5), (1, down, 1000)];
        assert_eq!(data, sent.map(|(number, way, bytes)| (Channel::Wire(number, way), bytes)));
        assert!(
            sent.iter().all(|&(number, way, _)| acks.contains(&(Channel::Ack(number, way), 0)))
        );
    }

    #[test]
    fn it_sees_its_own_ports_datagrams_and_those_of_one_call_as_one() {
        if let Err(error) = Packets::open() {
            return eprintln!("skipped, since there is no packet socket: {error}");
        }
        let [ours, other, first, second] =
            [(); 4].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
        let SocketAddr::V4(address) = ours.local_addr().unwrap() else { unreachable!() };
        let each: libc::c_int = 1232;
        #[allow(unsafe_code, reason = "rustix lacks the option")]
        // SAFETY: the kernel reads the four bytes of the value.
        let outcome = unsafe {
            let each = (&raw const each).cast();
            libc::setsockopt(second.as_raw_fd(), libc::SOL_UDP, libc::UDP_SEGMENT, each, 4)
        };
        assert_eq!(outcome, 0);
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("wire");
        let capture = Capture::start(address, &path).unwrap();
        let start = now();
        for (from, to, bytes) in
            [(&first, &ours, 40), (&first, &other, 7), (&ours, &first, 0), (&second, &ours, 2464)]
        {
            from.send_to(&vec![0; bytes], to.local_addr().unwrap()).unwrap();
            assert_eq!(to.recv(&mut [0; 4096]).unwrap(), bytes.min(1232));
        }
        drop(capture);
        let seen = recorder::read(&path).unwrap();
        let span = start - STEP..now() + STEP;
        assert!(seen.iter().all(|seen| span.contains(&Duration::from_nanos(seen.time))));
        // Another test may have that port's number for TCP.
        let datagrams = seen.iter().filter_map(|seen| match seen.channel {
            Channel::Datagrams(direction) => Some((direction, seen.bytes)),
            _ => None,
        });
        let sent = [(Direction::Up, 40), (Direction::Down, 0), (Direction::Up, 2464)];
        assert_eq!(datagrams.collect::<Vec<_>>(), sent);
    }
}
