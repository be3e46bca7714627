//! The checks of this machine: its drivers, its GPUs and its timers.

use std::time::Duration;

use anyhow::{Context, Result};
use evenbeat_core::device::Direction;
use evenbeat_core::limits::GPUS;
use evenbeat_core::params::SessionParams;
use evenbeat_runtime::cores::Reservation;
use evenbeat_runtime::oversleeps;

use super::Findings;
use crate::command::backend::{Backend, GpuArgs};
use crate::command::worker::{UNAVAILABLE, complaint};

/// Small, so that a GPU that is in use can still be tested.
const ARENA_BYTES: u64 = 64 << 20;
const SLEEPS: usize = 500;

/// Says whether there is a real one.
pub(super) fn check_gpus(findings: &mut Findings) -> Result<bool> {
    let mut has_gpu = false;
    for backend in [Backend::Hip, Backend::Cuda, Backend::Sim] {
        let args =
            GpuArgs { backend: Some(backend), arena: Some(ARENA_BYTES), ..GpuArgs::default() };
        let name = backend.name();
        let most = if backend == Backend::Sim { 1 } else { GPUS.into() };
        for index in 0..most {
            let checked =
                args.worker(index).arg("--check").output().context("cannot start a worker")?;
            match checked.status.code() {
                Some(0) => {
                    has_gpu |= backend != Backend::Sim;
                    let gpu = String::from_utf8_lossy(&checked.stdout);
                    findings.ok(format_args!(
                        "{name} {index}: {}; the kernels pass their self-test",
                        gpu.trim()
                    ));
                }
                Some(code) if code == i32::from(UNAVAILABLE) && backend != Backend::Sim => {
                    if index == 0 {
                        findings.note(
                            format_args!("{name}: {}", complaint(&checked)),
                            how_to_get(backend),
                        );
                    }
                    break;
                }
                _ => {
                    findings.problem(
                        format_args!("{name} {index}: {}", complaint(&checked)),
                        "free its memory or update its driver, or leave it out with `serve --devices`",
                    );
                    break;
                }
            }
        }
    }
    Ok(has_gpu)
}

pub(super) fn check_timing(params: &SessionParams, links: usize, findings: &Findings) {
    let schedule = &params.schedule;
    let interval = schedule.commands.interval.min(schedule.up.interval).min(schedule.down.interval);
    let late = oversleeps(Duration::from_millis(1), SLEEPS);
    let median = late[SLEEPS / 2];
    let tail = late[SLEEPS * 99 / 100];
    let what = format!(
        "a sleep ends {median:.0?} late, and one in a hundred {tail:.0?} or more; a session ticks every {interval:?}"
    );
    if tail < interval / 4 {
        findings.ok(what);
    } else {
        let remedy = "late ticks can show this machine's load: stop other work";
        findings.note(what, remedy);
    }
    let cores = Reservation::take(params, Direction::Up, links);
    match cores.shortfall() {
        None => {
            let left = std::thread::available_parallelism().map_or(1, usize::from);
            findings.ok(format_args!("cores: the clock gets its own, and a program {left} CPUs"));
        }
        Some(why) => findings.note(
            format_args!("cores: {why}"),
            "a program's load can show on the wire: use more cores or a lower `--rate`",
        ),
    }
}

fn how_to_get(backend: Backend) -> &'static str {
    match backend {
        Backend::Hip => {
            "a client needs none; to serve an AMD GPU, install ROCm and join the `render` group"
        }
        _ => "a client needs none; to serve an NVIDIA GPU, install a driver for CUDA 12.5 or later",
    }
}
