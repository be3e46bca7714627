//! What a trace calls each operation.

use std::collections::HashMap;
use std::sync::Arc;

use cpp_demangle::{DemangleOptions, Symbol};
use evenbeat_core::device::{GpuId, Launch, ModuleId, Region};
use evenbeat_core::program::{GpuOp, Op, StreamId};

use crate::channel::Loaded;

/// A template's name can fill pages.
const NAME_CHARACTERS: usize = 400;
/// The category of evenbeat's own work.
const OURS: &str = "host memory";

/// How something is shown. Its texts are escaped for JSON.
#[derive(Clone)]
pub(super) struct Label {
    pub(super) category: &'static str,
    pub(super) name: Arc<str>,
    /// The members of an object.
    pub(super) details: String,
}

/// The modules that have loaded, and the names of the kernels that have been launched.
#[derive(Default)]
pub(super) struct Names {
    modules: HashMap<(GpuId, ModuleId), Arc<Loaded>>,
    kernels: HashMap<(GpuId, ModuleId, u32), Arc<str>>,
}

impl Label {
    pub(super) fn plain(category: &'static str, name: &str) -> Self {
        Self { category, name: escaped(name).into(), details: String::new() }
    }

    pub(super) fn copy(name: &str, region: Region) -> Self {
        Self { details: format!(r#""bytes":{}"#, region.bytes()), ..Self::plain("copy", name) }
    }

    pub(super) fn is_programs(&self) -> bool {
        self.category != OURS
    }

    /// That of a wait for it.
    pub(super) fn awaited_in(&self, stream: StreamId) -> Self {
        Self {
            category: "wait",
            name: format!("wait for {}", self.name).into(),
            details: format!(r#""in":"{}""#, stream_name(stream)),
        }
    }
}

impl Names {
    pub(super) fn add(&mut self, gpu: GpuId, module: Arc<Loaded>) {
        self.modules.insert((gpu, module.id), module);
    }

    /// There is none for bookkeeping.
    pub(super) fn of(&mut self, gpu: GpuId, op: &Op) -> Option<Label> {
        Some(match op {
            Op::Gpu(GpuOp::Launch(launch)) => self.of_launch(gpu, launch),
            Op::Gpu(GpuOp::Replay { .. }) => Label::plain("kernel", "graph"),
            Op::Gpu(GpuOp::Copy { to, .. }) => Label::copy("copy within the GPU", *to),
            Op::Gpu(GpuOp::Fill { to, .. }) => Label::copy("fill", *to),
            Op::Upload { to, .. } => Label::copy("copy to the GPU", *to),
            Op::Download { from, .. } => Label::copy("copy from the GPU", *from),
            Op::Gpu(GpuOp::Patch(_)) => Label::plain(OURS, "the host's changes to shared memory"),
            Op::Gpu(GpuOp::Scan(_) | GpuOp::Snapshot(_)) => {
                Label::plain(OURS, "the GPU's changes to shared memory")
            }
            Op::Wait(point) => {
                Label::plain("order", &format!("behind {}", stream_name(point.stream)))
            }
            Op::WaitForShared(_) => Label::plain("order", "behind a shared event"),
            Op::Collectives(calls) => match &calls[..] {
                [call] => Label::plain("kernel", &call.to_string()),
                _ => Label::plain("kernel", &format!("a group of {} collectives", calls.len())),
            },
            Op::Call => Label::plain("order", "host function"),
            _ => return None,
        })
    }

    fn of_launch(&mut self, gpu: GpuId, launch: &Launch) -> Label {
        let name = self.kernels.entry((gpu, launch.module, launch.kernel)).or_insert_with(|| {
            let module = self.modules.get(&(gpu, launch.module));
            let kernel = module.and_then(|it| it.info.kernels.get(launch.kernel as usize));
            let symbol = kernel.map_or("kernel", |kernel| &kernel.name);
            escaped(&demangled(symbol).unwrap_or_else(|| symbol.into())).into()
        });
        let details = format!(r#""grid":{:?},"block":{:?}"#, launch.grid, launch.block);
        Label { category: "kernel", name: name.clone(), details }
    }
}

pub(super) fn stream_name(stream: StreamId) -> String {
    let gpu = stream.gpu().0;
    match stream.0 - stream.null().0 {
        0 => format!("GPU {gpu}, null stream"),
        _ if stream.is_urgent() => format!("GPU {gpu}, evenbeat's own stream"),
        number => format!("GPU {gpu}, stream {number}"),
    }
}

pub(super) fn escaped(text: &str) -> String {
    let short = text.chars().take(NAME_CHARACTERS).filter(|it| !it.is_control());
    String::from_iter(short).replace('\\', r"\\").replace('"', r#"\""#)
}

fn demangled(symbol: &str) -> Option<String> {
    // A name of C, such as `f`, could be read as a type.
    let symbol = Symbol::new(Some(symbol).filter(|it| it.starts_with("_Z"))?).ok()?;
    symbol.demangle(&DemangleOptions::new().no_params().no_return_type()).ok()
}
