//! Measures sessions across the link. Each figure stands beside what the link or the rate allows.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use evenbeat::{Grid, Session};
use evenbeat_core::rate::Rate;
use rand_xoshiro::Xoshiro256PlusPlus;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};
use rustix::net::sockopt::set_tcp_congestion;

use crate::link::{CLIENT, Link, SERVER};
use crate::process::Process;
use crate::server::Server;

const PROBE: &[u8] = include_bytes!("../../backend-common/conformance/code/probe.gfx90a.hsaco");
const CEILING: Rate = Rate::megabits(100);
const COPY_BYTES: usize = 64 << 20;
const WAITS: usize = 101;

/// The program's side of a measurement.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Job {
    Copies,
    Waits,
    /// Does nothing until its input ends.
    Idle,
}

/// A large copy each way against the default rate, and a module against an upload.
pub fn copies(link: &Link) -> Result<()> {
    let server = Server::start(link, SERVER)?;
    let mut run = server.run(link, &server.address, &["job", "copies"])?;
    let mut rate = |name| anyhow::Ok(Rate::of(COPY_BYTES as u64, await_time(&mut run, name)?));
    let module = rate("module")?;
    let up = rate("upload")?;
    let down = rate("download")?;
    println!("upload: {up}, {:.1}% of {CEILING}", percent(up, CEILING));
    println!("download: {down}, {:.1}% of {CEILING}", percent(down, CEILING));
    println!("module: {module}, {:.1}% of the upload", percent(module, up));
    finish(run)
}

/// The median wait for a small kernel, against the median echo of a datagram in the same session.
pub fn waits(link: &Link) -> Result<()> {
    let server = Server::start(link, SERVER)?;
    let mut run = server.run(link, &server.address, &["job", "waits"])?;
    let wait = await_time(&mut run, "wait")?;
    let round_trip = round_trip(link)?;
    let more = (wait.as_secs_f64() - round_trip.as_secs_f64()) * 1e3;
    println!("wait: {wait:.2?}, {more:.2} ms more than the round trip of {round_trip:.2?}");
    finish(run)
}

/// What a CUBIC flow to the server gets beside a session, against what it gets alone.
pub fn cubic(link: &Link, time: Duration) -> Result<()> {
    let alone = cubic_flow(link, time / 3)?;
    let server = Server::start(link, SERVER)?;
    let mut run = server.run(link, &server.address, &["job", "idle"])?;
    run.await_words("idle")?;
    let udp_bytes = || link.emulator().counters()[0].udp_bytes;
    let before = udp_bytes();
    let beside = cubic_flow(link, time)?;
    let ours = Rate::of(udp_bytes() - before, time);
    println!(
        "CUBIC: {beside}, {:.1}% of its {alone} alone; the session sent {ours}",
        percent(beside, alone)
    );
    finish(run)
}

impl Job {
    pub fn run(self) -> Result<()> {
        let session = Session::inherit()?;
        let gpu = session.gpu();
        let stream = gpu.stream()?;
        match self {
            Self::Copies => {
                let mut bytes = vec![0; COPY_BYTES];
                Xoshiro256PlusPlus::seed_from_u64(1).fill_bytes(&mut bytes);
                let image = padded_module(&bytes);
                println!("module took {}", timed(|| Ok(gpu.load(&image).map(drop)?))?.as_nanos());
                let buffer = stream.zeros(COPY_BYTES)?;
                stream.wait()?;
                let upload =
                    timed(|| Ok(stream.write(&buffer, &bytes).and_then(|()| stream.wait())?))?;
                println!("upload took {}", upload.as_nanos());
                let mut back = vec![0; COPY_BYTES];
                println!(
                    "download took {}",
                    timed(|| Ok(stream.read(&buffer, &mut back)?))?.as_nanos()
                );
                ensure!(back == bytes, "wrong data");
            }
            Self::Waits => {
                let count = gpu.load(PROBE)?.kernel("probe_count")?;
                let wait = median_time(|| {
                    stream.launch(&count, Grid::new(1, 1), &[])?;
                    Ok(stream.wait()?)
                })?;
                println!("wait took {}", wait.as_nanos());
            }
            Self::Idle => println!("idle"),
        }
        Ok(io::read_to_string(io::stdin()).map(drop)?)
    }
}

/// The probe's module with some bytes after it, and then its table of sections, so that they count.
fn padded_module(padding: &[u8]) -> Vec<u8> {
    const TABLE_FIELD: std::ops::Range<usize> = 40..48;
    let table = usize::from_le_bytes(PROBE[TABLE_FIELD].try_into().expect("eight bytes"));
    let mut image = [PROBE, padding, &PROBE[table..]].concat();
    image[TABLE_FIELD].copy_from_slice(&(PROBE.len() + padding.len()).to_le_bytes());
    image
}

fn round_trip(link: &Link) -> Result<Duration> {
    let near = link.client.enter(|| UdpSocket::bind((CLIENT, 0)))?;
    let far = link.server.enter(|| UdpSocket::bind((SERVER, 0)))?;
    median_time(|| {
        for (from, to) in [(&near, &far), (&far, &near)] {
            to.set_read_timeout(Some(Duration::from_secs(1)))?;
            from.send_to(&[0], to.local_addr()?)?;
            // An echo that is lost is slow, which the median leaves out.
            let _ = to.recv(&mut [0]);
        }
        Ok(())
    })
}

/// The rate of content that a new flow delivers in some time.
fn cubic_flow(link: &Link, time: Duration) -> Result<Rate> {
    let listener = link.server.enter(|| TcpListener::bind((SERVER, 0)))?;
    let mut sender = link.client.enter(|| TcpStream::connect(listener.local_addr()?))?;
    set_tcp_congestion(&sender, "cubic")?;
    let (mut receiver, _) = listener.accept()?;
    receiver.set_read_timeout(Some(time))?;
    // It ends when the receiver closes.
    std::thread::spawn(move || while sender.write_all(&[0; 1 << 16]).is_ok() {});
    let start = Instant::now();
    let mut buffer = vec![0; 1 << 16];
    let mut received = 0;
    while start.elapsed() < time {
        received += receiver.read(&mut buffer)? as u64;
    }
    Ok(Rate::of(received, start.elapsed()))
}

fn await_time(run: &mut Process, name: &str) -> Result<Duration> {
    Ok(Duration::from_nanos(run.await_words(&format!("{name} took"))?.parse()?))
}

fn finish(mut run: Process) -> Result<()> {
    ensure!(run.finish()?.success(), "the session failed:\n{}", run.said());
    Ok(())
}

fn timed(work: impl FnOnce() -> Result<()>) -> Result<Duration> {
    let start = Instant::now();
    work().map(|()| start.elapsed())
}

fn median_time(mut work: impl FnMut() -> Result<()>) -> Result<Duration> {
    let mut times = (0..WAITS).map(|_| timed(&mut work)).collect::<Result<Vec<_>>>()?;
    times.sort();
    Ok(times[WAITS / 2])
}

fn percent(part: Rate, whole: Rate) -> f64 {
    100.0 * part.0 as f64 / whole.0 as f64
}
