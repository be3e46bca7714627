//! A client's stores on one server, in memory, with an observer on the disk. It stands in for the stores'
//! part of the handshake, and for what a server does after a session.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io::{self, Cursor, Read, Write};

use evenbeat_backend_sim::SimConfig;
use evenbeat_core::device::{GpuId, Key};
use evenbeat_core::params::SessionParams;
use evenbeat_core::store::{
    CodeStore, Disk, KeepName, Kind, MANIFEST, Salt, SaveError, StoreSecret, Summary, UploadStore,
    salt_of,
};
use evenbeat_runtime::random;

use crate::nonces::Watched;
use crate::sim::{SimSession, ms};

/// All that the observer of a disk sees. Packs have random names, so he is given their sizes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Io {
    Open(usize),
    Read(usize),
    Create(u64),
    Write(usize),
    Commit(usize),
    Remove(usize),
}

/// One store's files.
#[derive(Clone, Default)]
pub struct SimDisk {
    pub files: RefCell<BTreeMap<String, Vec<u8>>>,
    pub log: RefCell<Vec<Io>>,
    /// The bytes that can still be written, if there is a limit.
    pub room: Cell<Option<usize>>,
    /// Once that is used up, nothing is removed either, as if the server had been killed.
    pub dies_when_full: bool,
    pub is_read_only: bool,
}

#[derive(Clone)]
pub struct SimStores {
    pub client: Key,
    pub server: [u8; 32],
    pub keep: Option<KeepName>,
    /// For each store.
    pub limit: u64,
    /// That of each session.
    pub gpu: SimConfig,
    /// By their names.
    pub disks: BTreeMap<String, SimDisk>,
}

/// The stores that a session has opened.
pub struct Opened {
    /// That of code, and then that of each GPU.
    pub summaries: Vec<Summary>,
    code: CodeStore,
    uploads: Vec<(String, UploadStore)>,
}

struct Reader<'a>(&'a SimDisk, Cursor<Vec<u8>>);
struct Writer<'a>(&'a SimDisk, String);

impl SimStores {
    pub fn new(keep: Option<&str>) -> Self {
        let keep = keep.map(|name| name.parse().unwrap());
        let disks = BTreeMap::new();
        Self {
            client: Key([1; 32]),
            server: [2; 32],
            keep,
            limit: 1 << 30,
            gpu: SimConfig::default(),
            disks,
        }
    }

    /// Starts a session with one server.
    pub fn open(&mut self, params: SessionParams) -> (SimSession, Opened) {
        let names: Vec<_> = KeepName::stores(self.keep.as_ref(), params.gpus).collect();
        let mut sim = SimSession::with_staging(params, &self.gpu);
        let secret = StoreSecret::new::<Watched>(&self.client, &self.server);
        let mut summaries = Vec::new();
        let mut code = None;
        let mut uploads = Vec::new();
        for (kind, name) in names {
            let disk = &*self.disks.entry(name.clone()).or_default();
            let salt = salt_of(disk, kind).unwrap_or(Salt(random()));
            let keys = secret.keys::<Watched>(&name, salt, &Key(random()));
            let gpu = GpuId(uploads.len() as u8);
            let node = &mut sim.nodes[gpu.index()];
            let summary = if kind == Kind::Code {
                let store =
                    CodeStore::open::<Watched>(disk, keys.clone(), self.limit, &node.workspace);
                code.insert(store).summary()
            } else {
                let device = (&mut node.bus as _, node.staging.unwrap());
                let terms = (keys.clone(), self.limit);
                let store = UploadStore::open::<Watched>(disk, terms, &node.workspace, device);
                uploads.push_mut((name, store)).1.summary()
            };
            // The client's check repeats one of the GPU's seals on purpose, so it is not watched.
            let access = secret.access::<evenbeat_runtime::HostCipher>(&keys, summary);
            sim.client.use_store(gpu, kind, access);
            summaries.push(summary);
        }
        (sim, Opened { summaries, code: code.unwrap(), uploads })
    }

    /// Writes the stores of a session that has ended, and returns the errors.
    pub fn save(&self, sim: &mut SimSession, opened: Opened) -> Vec<SaveError> {
        let code = &self.disks[CodeStore::NAME];
        let mut outcomes = vec![opened.code.save::<Watched>(code, &sim.nodes[0].workspace)];
        for ((name, store), node) in opened.uploads.into_iter().zip(&mut sim.nodes) {
            if node.generation.0 == 0 && node.worker.is_some() {
                let disk = &self.disks[&name];
                outcomes.push(store.save::<Watched>(disk, &node.workspace, &mut node.bus, &|| {}));
            }
        }
        outcomes.into_iter().filter_map(Result::err).collect()
    }

    /// Runs a program in a session of its own, which ends a few ticks after it, and writes the stores.
    pub fn run(
        &mut self,
        params: SessionParams,
        program: impl FnOnce(&mut SimSession),
    ) -> SimSession {
        let (mut sim, opened) = self.open(params);
        program(&mut sim);
        sim.run_to(sim.now + ms(5));
        let errors = self.save(&mut sim, opened);
        assert!(errors.is_empty(), "{errors:?}");
        sim
    }

    /// What each disk has seen since this was last called.
    pub fn take_trace(&self) -> Vec<Vec<Io>> {
        self.disks.values().map(|disk| disk.log.take()).collect()
    }
}

impl SimDisk {
    pub fn bytes(&self) -> usize {
        self.files.borrow().values().map(Vec::len).sum()
    }

    fn take_room(&self, bytes: usize) -> io::Result<()> {
        let left = self.room.get().map(|room| room.checked_sub(bytes));
        self.room.set(left.map(Option::unwrap_or_default));
        if left == Some(None) { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
    }
}

impl Disk for SimDisk {
    fn is_writable(&self) -> bool {
        !self.is_read_only
    }

    fn read(&self, name: &str) -> io::Result<(u64, Box<dyn Read + '_>)> {
        let bytes = self.files.borrow().get(name).cloned().ok_or(io::ErrorKind::NotFound)?;
        self.log.borrow_mut().push(Io::Open(bytes.len()));
        Ok((bytes.len() as u64, Box::new(Reader(self, Cursor::new(bytes)))))
    }

    fn create(&self, name: &str, len: u64) -> io::Result<Box<dyn Write + '_>> {
        assert!(!self.is_read_only);
        self.log.borrow_mut().push(Io::Create(len));
        assert!(self.files.borrow_mut().insert(name.into(), Vec::new()).is_none());
        Ok(Box::new(Writer(self, name.into())))
    }

    fn commit(&self, manifest: &[u8]) -> io::Result<()> {
        assert!(!self.is_read_only);
        self.log.borrow_mut().push(Io::Commit(manifest.len()));
        self.take_room(manifest.len())?;
        self.files.borrow_mut().insert(MANIFEST.into(), manifest.into());
        Ok(())
    }

    fn sweep(&self, packs: &[String]) {
        let is_dead = self.dies_when_full && self.room.get() == Some(0);
        let mut files = self.files.borrow_mut();
        let goes = |name: &String, _: &mut _| !is_dead && name != MANIFEST && !packs.contains(name);
        let removed = files.extract_if(.., goes).map(|(_, bytes)| Io::Remove(bytes.len()));
        self.log.borrow_mut().extend(removed);
    }
}

impl Read for Reader<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0.log.borrow_mut().push(Io::Read(into.len()));
        self.1.read(into)
    }
}

impl Write for Writer<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.log.borrow_mut().push(Io::Write(bytes.len()));
        self.0.take_room(bytes.len())?;
        self.0.files.borrow_mut().get_mut(&self.1).unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
