//! Launches.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use evenbeat_core::device::KernelInfo;
use evenbeat_core::limits::ARGUMENT_BYTES;
use evenbeat_guest::{Args, Grid, StreamId};
use evenbeat_guest_common::abi::Abi;
use evenbeat_guest_common::arguments;
use evenbeat_guest_common::arguments::{Params, mention_printf};
use evenbeat_guest_common::event::event_for;
use evenbeat_guest_common::ffi::{Dim3, Handle, In, Out, Ptr, require, require_or};
use evenbeat_guest_common::status::{Error, Result, Status};

use crate::entry::{api, local};
use crate::runtime::Runtime;
use crate::state::modules::Function;
use crate::version::abi;

/// Tags and their values, which name one buffer with all the arguments.
pub type Extra = In<In<u8>>;

/// How deep `<<<>>>` may nest, as it does when an argument's expression launches a kernel.
const NESTING: usize = 32;

/// What stands between `<<<` and `>>>`.
#[derive(Clone, Copy)]
pub struct Configuration {
    pub blocks: Dim3,
    pub block: Dim3,
    pub shared: u64,
    pub stream: Handle,
}

thread_local! {
    // These two have no destructor, so a kernel can be launched from the program's own.
    static CONFIGURED: [Cell<Option<Configuration>>; NESTING] =
        const { [const { Cell::new(None) }; NESTING] };
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static SET_UP: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

pub struct Launch<'a> {
    function: &'a Function,
    grid: Grid,
    args: Args,
    stream: Handle,
}

impl Configuration {
    fn push(self) -> Result {
        let depth = DEPTH.get();
        require_or(depth < NESTING, Error::InvalidConfiguration)?;
        CONFIGURED.with(|stack| stack[depth].set(Some(self)));
        DEPTH.set(depth + 1);
        Ok(())
    }

    fn pop() -> Result<Self> {
        DEPTH.set(DEPTH.get().saturating_sub(1));
        CONFIGURED.with(|stack| stack[DEPTH.get()].take()).ok_or(Error::MissingConfiguration)
    }

    /// A `__global__` function runs on its stream's GPU, whichever is current.
    pub fn function(self, rt: &'static Runtime, stub: Ptr) -> Result<Arc<Function>> {
        rt.function_to_launch(rt.stream(self.stream).map_or(rt.current(), StreamId::gpu), stub)
    }

    fn of(self, function: &Function, args: Args) -> Launch<'_> {
        let Self { blocks: Dim3(blocks), block: Dim3(block), shared, stream } = self;
        let shared_bytes = shared.try_into().unwrap_or(u32::MAX);
        let grid = Grid { blocks, block, shared_bytes, ..Grid::default() };
        Launch { function, grid, args, stream }
    }

    pub fn with<'a>(
        self,
        function: &'a Function,
        params: &Params,
        extra: &Extra,
    ) -> Result<Launch<'a>> {
        Ok(self.of(function, pack(function.kernel.info(), params, extra)?))
    }
}

impl Launch<'_> {
    pub fn cooperative(mut self, is: bool) -> Self {
        self.grid.cooperative = is;
        self
    }

    /// Takes the size of the grid to be in threads, not blocks.
    fn in_threads(mut self) -> Result<Self> {
        let Grid { blocks, block, short_by, .. } = &mut self.grid;
        for i in 0..3 {
            let threads = blocks[i];
            block[i] = block[i].min(threads);
            require_or(block[i] > 0, Error::InvalidConfiguration)?;
            blocks[i] = threads.div_ceil(block[i]);
            short_by[i] = ((block[i] - threads % block[i]) % block[i]) as u16;
        }
        require(*short_by == [0; 3] || !self.function.kernel.info().whole_blocks)?;
        Ok(self)
    }

    pub fn run(self, rt: &'static Runtime) -> Result {
        self.run_between(rt, Handle::NULL, Handle::NULL)
    }

    /// Records whichever of the two events is not null.
    fn run_between(self, rt: &'static Runtime, start: Handle, stop: Handle) -> Result {
        let stream = rt.stream_or(self.stream, Error::InvalidValue)?;
        let kernel = &self.function.kernel;
        let event = |handle: Handle| match event_for(handle, stream) {
            _ if handle.is_null() => Ok(None),
            Ok(id) if rt.process.events().check(id).is_ok() => Ok(Some(id)),
            _ => Err(Error::InvalidValue),
        };
        let start = event(start)?;
        let stop = event(stop)?;
        // Only ROCm 6 does not call this an invalid configuration.
        let threads: u128 = self.grid.block.iter().map(|&n| u128::from(n)).product();
        require(
            threads <= rt.process.gpu(stream.gpu()).max_block_threads.into() || abi() != Abi::V6,
        )?;
        rt.enforce_access()?;
        if let Some(start) = start {
            rt.process.events().record(start, stream)?;
        }
        rt.process.launches().launch(stream, kernel, self.grid, self.args)?;
        mention_printf(kernel);
        stop.map_or(Ok(()), |stop| Ok(rt.process.events().record(stop, stream)?))
    }
}

#[unsafe(no_mangle)]
extern "C" fn __hipPushCallConfiguration(
    blocks: Dim3,
    block: Dim3,
    shared: u64,
    stream: Handle,
) -> Status {
    local(|| Configuration { blocks, block, shared, stream }.push())
}

#[unsafe(no_mangle)]
extern "C" fn __hipPopCallConfiguration(
    blocks: Out<Dim3>,
    block: Out<Dim3>,
    shared: Out<u64>,
    stream: Out<Handle>,
) -> Status {
    local(|| {
        // The stub launches whatever this returns, so with no configuration it gets an empty grid.
        blocks.set(Dim3([0; 3]))?;
        let popped = Configuration::pop()?;
        blocks.set(popped.blocks).and(block.set(popped.block))?;
        shared.set(popped.shared).and(stream.set(popped.stream))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipLaunchKernel(
    stub: Ptr,
    blocks: Dim3,
    block: Dim3,
    params: Params,
    shared: u64,
    stream: Handle,
) -> Status {
    hipExtLaunchKernel(stub, blocks, block, params, shared, stream, Handle::NULL, Handle::NULL)
}

/// Its last argument, like that of `hipExtModuleLaunchKernel`, allows another order but needs none.
#[unsafe(no_mangle)]
extern "C" fn hipExtLaunchKernel(
    stub: Ptr,
    blocks: Dim3,
    block: Dim3,
    params: Params,
    shared: u64,
    stream: Handle,
    start: Handle,
    stop: Handle,
) -> Status {
    let configuration = Configuration { blocks, block, shared, stream };
    api(|rt| {
        configuration
            .with(&*configuration.function(rt, stub)?, &params, &In::NULL)?
            .run_between(rt, start, stop)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipLaunchCooperativeKernel(
    stub: Ptr,
    blocks: Dim3,
    block: Dim3,
    params: Params,
    shared: u32,
    stream: Handle,
) -> Status {
    let configuration = Configuration { blocks, block, shared: shared.into(), stream };
    api(|rt| {
        configuration
            .with(&*configuration.function(rt, stub)?, &params, &In::NULL)?
            .cooperative(true)
            .run(rt)
    })
}

/// The calls that take a handle and six sizes, each under all its names.
macro_rules! module_launches {
    ($(
        $name:literal($shared:ty $(, $arg:ident: $type:ty)*) |$rt:ident, $launch:ident| $run:expr;
    )*) => {$(
        const _: () = {
            #[unsafe(export_name = $name)]
            extern "C" fn launch(
                function: Handle, x: u32, y: u32, z: u32, width: u32, height: u32, depth: u32,
                shared: $shared, stream: Handle, params: Params, $($arg: $type),*
            ) -> Status {
                let blocks = Dim3([x, y, z]);
                let block = Dim3([width, height, depth]);
                let configuration = Configuration { blocks, block, shared: shared.into(), stream };
                api(|$rt| {
                    $rt.check_launched(function);
                    let function = $rt.function(function)?;
                    let $launch = |extra: &Extra| configuration.with(&function, &params, extra);
                    $run
                })
            }
        };
    )*};
}

module_launches! {
    "hipModuleLaunchKernel"(u32, extra: Extra) |rt, launch| launch(&extra)?.run(rt);
    "hipModuleLaunchCooperativeKernel"(u32) |rt, launch| launch(&In::NULL)?.cooperative(true).run(rt);
}

macro_rules! timed_launches {
    ($($name:literal)*) => {
        module_launches! {$(
            $name(u64, extra: Extra, start: Handle, stop: Handle)
                |rt, launch| launch(&extra)?.in_threads()?.run_between(rt, start, stop);
        )*}
    };
}

// Older headers declare these two with C++ linkage.
timed_launches! {
    "hipExtModuleLaunchKernel"
    "hipHccModuleLaunchKernel"
    "_Z24hipExtModuleLaunchKernelP18ihipModuleSymbol_tjjjjjjmP12ihipStream_tPPvS4_P11ihipEvent_tS6_j"
    "_Z24hipHccModuleLaunchKernelP18ihipModuleSymbol_tjjjjjjmP12ihipStream_tPPvS4_P11ihipEvent_tS6_"
}

#[unsafe(no_mangle)]
extern "C" fn hipConfigureCall(blocks: Dim3, block: Dim3, shared: u64, stream: Handle) -> Status {
    __hipPushCallConfiguration(blocks, block, shared, stream)
}

#[unsafe(no_mangle)]
extern "C" fn hipSetupArgument(value: In<u8>, len: usize, offset: usize) -> Status {
    local(|| {
        let end = offset.saturating_add(len);
        let value = require(end <= ARGUMENT_BYTES).and_then(|()| value.array(len))?;
        SET_UP.with_borrow_mut(|args| {
            args.resize(args.len().max(end), 0);
            args[offset..end].copy_from_slice(value);
        });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipLaunchByPtr(stub: Ptr) -> Status {
    api(|rt| {
        let mut set_up = SET_UP.take();
        let configuration = Configuration::pop()?;
        let function = configuration.function(rt, stub)?;
        set_up.truncate(function.kernel.info().argument_bytes());
        let args = Args::copy_of(&set_up);
        set_up.clear();
        SET_UP.set(set_up);
        configuration.of(&function, args).run(rt)
    })
}

pub fn pack(kernel: &KernelInfo, params: &Params, extra: &Extra) -> Result<Args> {
    if extra.is_null() {
        return arguments::pack(kernel, params, None);
    }
    for (index, tag) in [(0, 1), (2, 2), (4, 3)] {
        require(extra.array(index + 1)?[index].ptr() == Ptr(tag))?;
    }
    let extra = extra.array(4)?;
    // Before ROCm 7 the runtime does not read the size, and programs give a wrong one, or an `int`.
    let len = match abi() >= Abi::V7 {
        true => usize::from_ne_bytes(*extra[3].cast().get()?),
        false => usize::MAX,
    };
    require(kernel.params.is_empty() || len > 0)?;
    arguments::pack(kernel, params, Some((&extra[1], len)))
}
