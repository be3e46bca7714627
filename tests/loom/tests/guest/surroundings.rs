//! What the link and the service thread use of the rest of their crate, and of the system.

use evenbeat_core::failure::Failure;
use evenbeat_core::order::OrderError;
use evenbeat_loom::sync::{Mutex, MutexGuard};

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Failed(#[from] Failure),
    #[error(transparent)]
    Order(#[from] OrderError),
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap()
}

pub fn wait_for_close(_: &fork::Unshared) {
    unreachable!("a model closes the link itself");
}

/// No model forks, and none needs its socket.
pub mod fork {
    pub struct Unshared;

    impl Unshared {
        pub fn get(&self) -> Result<&Self, super::Error> {
            Ok(self)
        }

        pub fn shutdown(&self, _: std::net::Shutdown) -> std::io::Result<()> {
            Ok(())
        }
    }
}

pub mod module {
    use evenbeat_core::device::{ModuleId, ModuleInfo};

    pub struct Loaded(ModuleId, ModuleInfo);

    impl Loaded {
        pub fn new(id: ModuleId, info: ModuleInfo) -> Self {
            Self(id, info)
        }
    }
}

/// No model has a shelf.
pub mod shelved {
    use evenbeat_core::failure::Failure;
    use evenbeat_loom::Consumer;

    pub struct Mover;

    impl Mover {
        pub fn take(&mut self, _: &crate::Link, _: &mut Consumer) -> Result<(), Failure> {
            Err(crate::service::unexpected("shelf"))
        }
    }

    impl Drop for Mover {
        fn drop(&mut self) {}
    }
}

pub mod thread {
    pub type Thread = loom::thread::JoinHandle<()>;

    pub fn spawn(_: &std::ffi::CStr, run: impl FnOnce() + 'static) -> std::io::Result<Thread> {
        Ok(loom::thread::spawn(run))
    }
}

/// Downloads of one byte, into memory that loom watches.
pub mod transfer {
    use std::sync::Arc;

    use evenbeat_core::device::DeviceAddr;

    pub enum Role {
        Snapshot(Vec<u8>),
        Sink(Option<DeviceAddr>),
    }

    pub struct Transfer {
        pub role: Role,
        memory: Option<Arc<Memory>>,
    }

    pub struct Memory(loom::cell::Cell<u8>);

    // SAFETY: loom runs all threads of a model in turn, and fails it if two of them race here.
    unsafe impl Sync for Memory {}

    impl Memory {
        pub fn take(&self) -> u8 {
            self.0.replace(0)
        }
    }

    impl Transfer {
        pub fn sink() -> (Self, Arc<Memory>) {
            let memory = Arc::new(Memory(loom::cell::Cell::new(0)));
            (Self { role: Role::Sink(None), memory: Some(memory.clone()) }, memory)
        }

        pub fn bytes(&self) -> u64 {
            1
        }

        pub fn left(&self) -> u64 {
            self.memory.is_some().into()
        }

        pub fn read(&mut self, _: evenbeat_loom::SharedBytesMut<'_>) -> Option<()> {
            None
        }

        pub fn write(&mut self, bytes: evenbeat_loom::SharedBytes<'_>) -> Option<()> {
            self.memory.take().map(|memory| memory.0.set(bytes.to_vec()[0]))
        }
    }
}
