//! What the client's threads share, and how they wake each other.

use std::time::Instant;

use evenbeat_core::client::Client;
use evenbeat_core::device::{DeviceInfo, GpuId};
use evenbeat_core::failure::Failure;
use evenbeat_core::params::SessionParams;

use super::buffers::SessionBuffers;
use super::files::FileCache;
use super::sync::{Condvar, Mutex};

pub(super) struct Shared {
    pub(super) params: SessionParams,
    /// The name of each server.
    pub(super) servers: Vec<String>,
    pub(super) client: Mutex<Client>,
    pub(super) buffers: SessionBuffers,
    pub(super) files: FileCache,
    /// Signalled when the client may have notices.
    pub(super) notices: Condvar,
    /// Signalled when the client has data for a record.
    pub(super) uploads: Condvar,
    pub(super) began: Instant,
    outcome: Mutex<Option<Result<(), Failure>>>,
    ended: Condvar,
}

impl Shared {
    pub(super) fn new(
        params: SessionParams,
        servers: Vec<String>,
        gpus: Vec<DeviceInfo>,
        buffers: SessionBuffers,
    ) -> Self {
        Self {
            client: Mutex::new(Client::new(&params, gpus)),
            files: FileCache::default(),
            notices: Condvar::new(),
            uploads: Condvar::new(),
            began: Instant::now(),
            outcome: Mutex::new(None),
            ended: Condvar::new(),
            params,
            servers,
            buffers,
        }
    }

    /// Tells every process, and then whoever waits, that the session is over.
    pub(super) fn end(&self, outcome: Result<(), Failure>) {
        self.update(|client| client.fail(outcome.clone().err().unwrap_or(Failure::Ended)));
        *self.outcome.lock() = Some(outcome);
        self.ended.notify_all();
    }

    pub(super) fn wait(&self) -> Result<(), Failure> {
        let mut outcome = self.outcome.lock();
        loop {
            match &*outcome {
                Some(outcome) => return outcome.clone(),
                None => self.ended.wait(&mut outcome),
            }
        }
    }

    /// Adds the server's name to a failure, if the session has several servers.
    pub(super) fn at_server(&self, server: usize, failure: Failure) -> Failure {
        if self.servers.len() > 1 { failure.at(&self.servers[server]) } else { failure }
    }

    /// The same, and the GPU too.
    pub(super) fn at_gpu(&self, gpu: GpuId, failure: Failure) -> Failure {
        let alone = self.servers.len() == 1 && self.params.gpus == 1;
        let failure = if alone { failure } else { failure.at(format_args!("GPU {}", gpu.0)) };
        self.at_server((gpu.0 / self.params.gpus).into(), failure)
    }

    /// Changes the client, and wakes the threads that may have work as a result.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut Client) -> T) -> T {
        let mut client = self.client.lock();
        let result = change(&mut client);
        self.wake(&client);
        result
    }

    pub(super) fn wake(&self, client: &Client) {
        if client.has_notices() {
            self.notices.notify_all();
        }
        let gpus = GpuId::all(self.servers.len() * usize::from(self.params.gpus));
        let mut channels =
            gpus.flat_map(|gpu| self.params.data_connections().map(move |it| (gpu, it)));
        if channels.any(|(gpu, connection)| client.has_content(gpu, connection)) {
            self.uploads.notify_all();
        }
    }
}
