//! A program for the tests of the command, which does what its argument says.

use std::error::Error;
use std::io::Write;
use std::process::Command;
use std::time::Duration;

use evenbeat::{Grid, Session};

fn main() -> Result<(), Box<dyn Error>> {
    let session = Session::inherit()?;
    let gpu = session.gpu();
    let probe: &[u8] = match gpu.arch() {
        "gfx90a" => include_bytes!("../../backend-common/conformance/code/probe.gfx90a.hsaco"),
        "gfx942" => include_bytes!("../../backend-common/conformance/code/probe.gfx942.hsaco"),
        "gfx1100" => include_bytes!("../../backend-common/conformance/code/probe.gfx1100.hsaco"),
        _ => include_bytes!("../../backend-common/conformance/code/probe.ptx"),
    };
    let module = gpu.load(probe)?;
    let stream = gpu.stream()?;
    let places = module.kernel("probe_places")?;
    let count = module.kernel("probe_count")?;
    let round = |salt: u32| -> Result<(), Box<dyn Error>> {
        let values: Vec<_> = (0..50_000).map(|index| index ^ salt).collect();
        let buffer = stream.upload(&values)?;
        (0..100).try_for_each(|_| stream.launch(&count, Grid::new(1, 64), &[]))?;
        assert!(stream.download(&buffer)? == values, "wrong data was delivered");
        Ok(())
    };
    let outcome = match std::env::args().nth(1).as_deref() {
        Some("once") => round(0),
        Some("flood") => (0..).try_for_each(round),
        Some("waits") => (0..50).try_for_each(|_| {
            stream.launch(&count, Grid::new(1, 64), &[])?;
            Ok(stream.wait()?)
        }),
        Some("ambles") => (0..50).try_for_each(|_| {
            std::thread::sleep(Duration::from_millis(20));
            Ok(stream.launch(&count, Grid::new(1, 64), &[])?)
        }),
        Some("steady") => (|| {
            let input = std::thread::spawn(|| std::io::read_to_string(std::io::stdin()));
            let counter = module.variable::<u32>("probe_counter")?;
            let first = stream.download(&counter)?[0];
            for done in 1_u32.. {
                let is_last = input.is_finished();
                round(done)?;
                let counted = stream.download(&counter)?[0].wrapping_sub(first);
                assert!(counted == done.wrapping_mul(6400), "wrong count of launches");
                // In one write, so that it cannot mix with the words of `run`.
                std::io::stderr().write_all(format!("round {done}\n").as_bytes())?;
                if is_last {
                    break;
                }
            }
            Ok(())
        })(),
        Some("killed") => {
            std::thread::spawn(|| {
                std::thread::sleep(Duration::from_millis(500));
                rustix::process::kill_process(
                    rustix::process::getpid(),
                    rustix::process::Signal::KILL,
                )
            });
            (0..).try_for_each(round)
        }
        Some("fault") => {
            round(0)?;
            stream.launch(&places, Grid::new(1, 1), &[&0_u8, &16_u64, &0_u16, &0_u32])?;
            stream.wait().map_err(Into::into)
        }
        Some("ignores") => {
            stream.launch(&places, Grid::new(1, 1), &[&0_u8, &16_u64, &0_u16, &0_u32])?;
            stream.wait().or(Ok(()))
        }
        Some("restarts") => ["fault", "once", "fault", "once"].into_iter().try_for_each(|how| {
            let status = Command::new(std::env::current_exe()?).arg(how).status()?;
            assert_eq!(status.success(), how == "once", "wrong end of a child");
            Ok(())
        }),
        Some("upload") => {
            let bytes = std::env::args().nth(2).ok_or("no number of bytes")?.parse()?;
            eprint!("copying...");
            let _buffer = stream.upload(&vec![7_u8; bytes])?;
            stream.wait()?;
            eprintln!(" done");
            Ok(())
        }
        Some("reloads") => {
            let rounds = std::env::args().nth(2).ok_or("no number of rounds")?.parse()?;
            (0..rounds).try_for_each(|round: u32| {
                let module = gpu.load(probe)?;
                if round % 100 < 2 {
                    stream.launch(&module.kernel("probe_count")?, Grid::new(1, 64), &[])?;
                    let counter = module.variable::<u32>("probe_counter")?;
                    drop(module);
                    assert_eq!(stream.download(&counter)?, [41 + 64], "wrong first value");
                }
                Ok(())
            })
        }
        _ => Err(
            "usage: behave once|flood|waits|ambles|steady|killed|fault|ignores|restarts|upload N|reloads N"
                .into(),
        ),
    };
    outcome.inspect_err(|error| println!("{error}"))
}
