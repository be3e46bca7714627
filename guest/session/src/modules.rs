//! Loading code, and finding its kernels and variables.

use std::borrow::Cow;
use std::os::unix::ffi::OsStringExt;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use evenbeat_core::device::{Extent, GpuId, JitOptions, Made, Object, Vendor};
use evenbeat_core::limits::PIECE_BYTES;
use evenbeat_core::program::{Question, Request, StreamId};

use crate::buffers::Kind;
use crate::channel::{Channel, Loaded, Loading};
use crate::copy::Copies;
use crate::error::{Error, wrong_answer};
use crate::gpus::Gpus;
use crate::kernel::{Kernel, Lease, Module};
use crate::memory::{AddressMap, HostMemory};
use crate::os::lock;
use crate::os::objects::Objects;
use crate::trace::Cause;

/// Loads modules, and looks up what they hold.
pub struct Modules {
    pub(crate) channel: Arc<Channel>,
    pub(crate) gpus: Arc<Gpus>,
    pub(crate) addresses: Arc<AddressMap>,
    pub(crate) host_memory: Arc<HostMemory>,
    pub(crate) copies: Arc<Copies>,
    /// The files that the client has been told of. It is held while a module is sent too, to keep
    /// its parts together and behind its file's name.
    pub(crate) sending: Mutex<Objects>,
    pub(crate) preloads: bool,
}

impl Modules {
    /// The code that a GPU needs out of an image, which may be a bundle for several.
    pub fn select<'a>(&self, gpu: GpuId, image: &'a [u8]) -> Result<Cow<'a, [u8]>, Error> {
        match self.gpus.get(gpu).vendor {
            Vendor::Amd => Ok(evenbeat_codeobj::select(image, &self.gpus.get(gpu).arch.parse()?)?),
            Vendor::Nvidia => {
                Ok(evenbeat_codeobj::nvidia::select(image, &self.gpus.get(gpu).arch)?)
            }
        }
    }

    /// Whether the session loads all the code in the process's files before it is asked for.
    pub fn preloads(&self) -> bool {
        self.preloads
    }

    /// Has it do so now for the libraries that have been opened since the last call or load.
    pub fn name_files(&self) {
        self.name_new_files(&mut lock(&self.sending));
    }

    /// Sends the [selected](Self::select) code of an image, without waiting for the GPU.
    pub fn load(&self, gpu: GpuId, image: &[u8]) -> Result<Module, Error> {
        self.send(gpu, &self.select(gpu, image)?)
    }

    /// The same, for selected PTX that the server's driver is to compile with some options.
    pub fn compile(&self, gpu: GpuId, ptx: &[u8], options: &JitOptions) -> Result<Module, Error> {
        self.send(gpu, &Object::Compiled(options.clone(), Bytes::copy_from_slice(ptx)).image())
    }

    /// What the driver had to tell of such a module. Waits for the module.
    pub fn made(&self, module: &Module) -> Result<Option<Made>, Error> {
        Ok(self.loaded(module)?.info.made.clone())
    }

    /// Has the server's driver make an object, and waits for it. It lasts as its module does.
    pub fn make(&self, gpu: GpuId, object: &Object) -> Result<(Module, Made), Error> {
        let module = self.send(gpu, &object.image())?;
        let made = match self.loaded(&module) {
            Err(Error::Refused(why)) => return Err(Error::NotMade(why)),
            loaded => loaded?.info.made.clone(),
        };
        Ok((module, made.ok_or_else(wrong_answer)?))
    }

    /// Waits for the GPU to take or refuse a module.
    pub fn wait_loaded(&self, module: &Module) -> Result<(), Error> {
        self.loaded(module).map(drop)
    }

    /// All the kernels of a module. Waits for the module.
    pub fn kernels(&self, module: &Module) -> Result<Vec<Kernel>, Error> {
        let loaded = self.loaded(module)?;
        loaded.info.kernels.iter().map(|kernel| self.kernel(module, &kernel.name)).collect()
    }

    /// Whether a module has variables that the host can name. Waits for the module.
    pub fn has_variables(&self, module: &Module) -> Result<bool, Error> {
        Ok(!self.loaded(module)?.info.globals.is_empty())
    }

    /// The mangled names of a module's variables. Waits for the module.
    pub fn global_names(&self, module: &Module) -> Result<Vec<String>, Error> {
        Ok(self.loaded(module)?.info.globals.iter().map(|global| global.name.clone()).collect())
    }

    /// A kernel, by its mangled name. Waits for the module.
    pub fn kernel(&self, module: &Module, name: &str) -> Result<Kernel, Error> {
        let lease = module.0.clone();
        let gpu = module.gpu();
        let module = self.loaded(module)?;
        let index = *module.by_name.get(name).ok_or_else(|| Error::NoSymbol(name.into()))?;
        let mut buffers = self.addresses.buffers()?;
        module.noted.call_once(|| {
            let variables = module.info.globals.iter().filter(|global| global.extent.len > 0);
            variables.for_each(|global| buffers.note_variable(gpu, global.extent));
        });
        Ok(Kernel { module, index, gpu, _lease: lease })
    }

    /// A variable, by its mangled name, which copies can use from now on. Waits for the module.
    pub fn global(&self, module: &Module, name: &str) -> Result<Extent, Error> {
        let gpu = module.gpu();
        let module = self.loaded(module)?;
        let global = module.info.globals.iter().find(|global| global.name == name);
        let extent = global.ok_or_else(|| Error::NoSymbol(name.into()))?.extent;
        let mut buffers = self.addresses.buffers()?;
        if extent.len > 0 && !buffers.overlaps(extent) {
            buffers.insert(gpu, extent, Kind::Global, 0);
        }
        Ok(extent)
    }

    /// Whether it has any that is `__managed__`. Waits for the module.
    pub fn has_managed(&self, module: &Module) -> Result<bool, Error> {
        Ok(self.loaded(module)?.info.globals.iter().any(|global| global.is_managed))
    }

    /// Whether a module's code marks a variable as `__managed__`. Waits for the module.
    pub fn is_managed(&self, module: &Module, name: &str) -> Result<bool, Error> {
        Ok(self.loaded(module)?.info.globals.iter().any(|it| it.is_managed && it.name == name))
    }

    /// Gives a module's variable a copy on the host, which is kept coherent with it for as long as
    /// the process lives. The copy has the variable's address, unless the process has something
    /// there.
    ///
    /// No kernel may be using the variable, and the stream must be on its GPU.
    pub fn share_variable(&self, stream: StreamId, variable: Extent) -> Result<Extent, Error> {
        let mut value = vec![0; variable.len as usize];
        self.copies.download(stream, &mut value, variable.addr)?;
        self.host_memory.mirror_variable(stream.gpu(), variable, &value)
    }

    fn send(&self, gpu: GpuId, code: &[u8]) -> Result<Module, Error> {
        let loading = Loading::default();
        let question = {
            let mut state = self.channel.state()?;
            let question = Question(state.next_number());
            state.loads.insert(question, loading.clone());
            question
        };
        let mut named = lock(&self.sending);
        self.name_new_files(&mut named);
        for part in code.chunks(PIECE_BYTES) {
            self.channel.send(&Request::Code(gpu, Bytes::copy_from_slice(part)));
        }
        self.channel.send(&Request::Load(question, gpu));
        let channel = Arc::downgrade(&self.channel);
        Ok(Module(Arc::new(Lease {
            loading,
            gpu,
            channel,
            buffers: Arc::downgrade(&self.addresses.table),
        })))
    }

    fn name_new_files(&self, named: &mut Objects) {
        let paths = if self.preloads { named.take_new() } else { Vec::new() };
        let mut part = Vec::new();
        let mut bytes = 0;
        for path in paths {
            bytes += path.as_os_str().len();
            part.push(Bytes::from(path.into_os_string().into_vec()));
            // One message holds a thousand paths of the usual length.
            if bytes > PIECE_BYTES / 2 {
                self.channel.send(&Request::Files(std::mem::take(&mut part)));
                bytes = 0;
            }
        }
        if !part.is_empty() {
            self.channel.send(&Request::Files(part));
        }
    }

    fn loaded(&self, module: &Module) -> Result<Arc<Loaded>, Error> {
        self.channel
            .wait_because(Cause::Other("code to load"), |_| module.0.loading.get().cloned())?
            .0
    }
}
