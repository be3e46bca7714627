//! Runs the conformance suite on the first NVIDIA GPU, each check in a process of its own.
//!
//! Usage: `conformance [SEED]`

use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use evenbeat_backend_cuda::{ENVIRONMENT, open};
use evenbeat_conformance::{CHECKS, Size};

/// A check that takes longer has hung.
const TIMEOUT: Duration = Duration::from_secs(60);

fn main() -> Result<ExitCode, Box<dyn std::error::Error>> {
    let mut args = std::env::args().skip(1);
    let seed = args.next().map_or(Ok(1), |seed| seed.parse()).map_err(|_| "SEED is a number")?;
    if let Some(name) = args.next() {
        let check = CHECKS.iter().find(|check| check.name == name).ok_or("no such check")?;
        check.run(|setup| open(0, setup), Size::Large, seed);
        return Ok(ExitCode::SUCCESS);
    }

    let mut failed = 0;
    for check in CHECKS {
        let start = Instant::now();
        let mut child = Command::new(std::env::current_exe()?)
            .args([&seed.to_string(), check.name])
            .envs(ENVIRONMENT.iter().copied())
            .spawn()?;
        while child.try_wait()?.is_none() && start.elapsed() < TIMEOUT {
            std::thread::sleep(Duration::from_millis(10));
        }
        child.kill()?;
        let passed = child.wait()?.success();
        println!("    {} in {:.1?}", if passed { "passed" } else { "FAILED" }, start.elapsed());
        failed += usize::from(!passed);
    }
    println!("{failed} of {} checks failed", CHECKS.len());
    Ok(if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
