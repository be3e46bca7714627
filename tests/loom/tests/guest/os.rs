//! Stands in for the guest's `os` module: its threads and locks are loom's, and nothing forks.

use evenbeat_loom::sync::{Mutex, MutexGuard};

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap()
}

pub fn say(_: &str) {}

pub mod address_space {
    use evenbeat_core::device::DeviceAddr;

    pub fn pointer(addr: DeviceAddr) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(addr.0 as usize)
    }

    pub fn address(pointer: *const u8) -> DeviceAddr {
        DeviceAddr(pointer.expose_provenance() as u64)
    }
}

pub mod fork {
    /// No model needs the socket: each closes the channel itself.
    pub struct ForkSafeSocket;

    impl ForkSafeSocket {
        pub fn get(&self) -> Result<&Self, crate::error::Error> {
            Ok(self)
        }

        pub fn shutdown(&self, _: std::net::Shutdown) -> std::io::Result<()> {
            Ok(())
        }
    }
}

pub mod stdio {
    pub fn print(_: &[evenbeat_core::console::Message]) {}
}

pub mod thread {
    pub struct Thread(loom::thread::JoinHandle<()>);

    impl Thread {
        pub fn join(self) {
            self.0.join().unwrap();
        }
    }

    pub fn spawn(_: &std::ffi::CStr, run: impl FnOnce() + 'static) -> std::io::Result<Thread> {
        Ok(Thread(loom::thread::spawn(run)))
    }
}
