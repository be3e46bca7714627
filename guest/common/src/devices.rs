//! The GPUs that a program sees, and the numbers that it knows them by.

use std::cell::Cell;
use std::sync::atomic::{AtomicU32, Ordering};

use evenbeat_core::device::DeviceInfo;
use evenbeat_guest::{GpuId, Kind, StreamId, lock};

use crate::face::Abi;
use crate::ffi::{In, Out, Ptr, require};
use crate::runtime::Runtime;
use crate::status::{Error, Result};

thread_local! {
    static CURRENT: Cell<Option<GpuId>> = const { Cell::new(None) };
}

/// What is kept for each GPU.
pub struct Device {
    /// For the library's own copies, which must not wait for the program's streams.
    pub own_stream: StreamId,
    pub flags: AtomicU32,
}

pub fn make_current(gpu: GpuId) {
    CURRENT.set(Some(gpu));
}

/// A remote GPU is on no bus of this machine, so its number stands for its bus.
pub fn pci_bus_id(gpu: GpuId) -> String {
    format!("0000:{:02x}:00.0", gpu.0)
}

pub fn uuid(gpu: GpuId) -> [u8; 16] {
    *format!("evenbeat-gpu-{:03}", gpu.0).as_bytes().first_chunk().expect("it has three digits")
}

/// As `nvidia-smi` writes it.
pub fn uuid_text(gpu: GpuId) -> String {
    let digits = format!("{:032x}", u128::from_be_bytes(uuid(gpu)));
    let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|group| &digits[group]);
    format!("GPU-{}", groups.join("-"))
}

impl Runtime {
    /// The GPUs that the program sees, in the order of its numbers.
    pub fn gpus(&self) -> impl Iterator<Item = GpuId> + '_ {
        let find = || {
            let names = ["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"];
            let list = names.iter().skip((self.abi == Abi::Cuda).into()).find_map(std::env::var_os);
            choose(list.as_ref().map(|list| list.to_string_lossy()).as_deref(), self.devices.len())
        };
        self.visible.get_or_init(find).iter().copied()
    }

    /// Fails if the session has, or if the program sees no GPU.
    pub fn check(&self) -> Result {
        self.gpus().next().ok_or(Error::NoDevice)?;
        Ok(self.process.check()?)
    }

    /// The GPU with a number that the program has given.
    pub fn gpu(&self, device: i32) -> Result<GpuId> {
        let gpu = usize::try_from(device).ok().and_then(|device| self.gpus().nth(device));
        gpu.ok_or(Error::InvalidDevice)
    }

    /// The number that the program knows a GPU by.
    pub fn ordinal(&self, gpu: GpuId) -> i32 {
        self.gpus().position(|visible| visible == gpu).map_or(-1, |device| device as i32)
    }

    /// The GPU that this thread has chosen, or else the first.
    pub fn current(&self) -> GpuId {
        CURRENT.get().or_else(|| self.gpus().next()).unwrap_or_default()
    }

    pub fn info(&self, device: i32) -> Result<&DeviceInfo> {
        Ok(self.process.gpu(self.gpu(device)?))
    }

    pub fn device(&self, gpu: GpuId) -> &Device {
        &self.devices[gpu.index()]
    }

    /// Waits for all of a GPU's streams.
    pub fn synchronize(&self, gpu: GpuId) -> Result {
        self.process.captures().refuse_on(gpu)?;
        self.process.streams().synchronize_gpu(gpu)?;
        self.trim_pools()
    }

    /// Frees all that the program has on a GPU, but its modules and the managed memory that `stays`.
    pub fn reset(&self, gpu: GpuId, stays: impl Fn(Ptr) -> bool) -> Result {
        self.process.streams().synchronize_gpu(gpu)?;
        let streams: Vec<_> =
            lock(&self.streams).keys().copied().filter(|id| id.gpu() == gpu).collect();
        streams.into_iter().try_for_each(|stream| self.destroy_stream(stream))?;
        lock(&self.pools).forget(self, gpu)?;
        lock(&self.virtual_memory).forget(self, gpu);
        for buffer in
            self.process.addresses().all_buffers()?.into_iter().filter(|buffer| buffer.gpu == gpu)
        {
            lock(&self.notes).remove(&buffer.id);
            match buffer.kind {
                Kind::Global => {}
                Kind::Managed | Kind::Registered if stays(buffer.extent.addr.into()) => {}
                Kind::Registered => self.process.host_memory().unregister(buffer.extent.addr)?,
                _ => self.process.memory().free(buffer.extent.addr)?,
            }
        }
        self.device(gpu).flags.store(0, Ordering::Relaxed);
        Ok(())
    }
}

pub fn get(rt: &Runtime, device: Out<i32>, ordinal: i32) -> Result {
    device.check().and(rt.gpu(ordinal)).and_then(|_| device.set(ordinal))
}

pub fn get_name(rt: &Runtime, name: Out<u8>, room: i32, device: i32) -> Result {
    name.set_text(&rt.info(device)?.name, room.try_into().unwrap_or(0))
}

pub fn get_uuid(rt: &Runtime, out: Out<[u8; 16]>, device: i32) -> Result {
    out.set(uuid(rt.gpu(device)?))
}

pub fn total_memory(rt: &Runtime, bytes: Out<u64>, device: i32) -> Result {
    bytes.set(rt.info(device)?.arena.len)
}

pub fn get_pci_bus_id(rt: &Runtime, id: Out<u8>, room: i32, device: i32) -> Result {
    let text = pci_bus_id(rt.gpu(device)?);
    let room = room.try_into().unwrap_or(0);
    id.set_text(&text, room).and(require(room > text.len()))
}

pub fn get_by_pci_bus_id(rt: &Runtime, device: Out<i32>, id: In<u8>) -> Result {
    let id = id.name()?;
    let gpu = rt.gpus().find(|&gpu| pci_bus_id(gpu) == id).ok_or(Error::InvalidValue)?;
    device.set(rt.ordinal(gpu))
}

/// No kernel can reach another GPU's memory: the bus would show each access. Copies can.
pub fn can_access_peer(rt: &Runtime, can: Out<i32>, device: i32, peer: i32) -> Result {
    can.check()?;
    if device != peer {
        rt.gpu(device).and(rt.gpu(peer))?;
    }
    can.set(0)
}

/// Reads a list of numbers and UUIDs, which ends before the first that names no further GPU.
fn choose(list: Option<&str>, count: usize) -> Vec<GpuId> {
    let Some(list) = list else { return GpuId::all(count).collect() };
    let mut chosen = Vec::new();
    for name in list.split(',').map(str::trim) {
        let is_named = |gpu: &GpuId| match name.parse() {
            Ok(number) => gpu.index() == number,
            Err(_) => name.starts_with("GPU-") && uuid_text(*gpu).starts_with(name),
        };
        match GpuId::all(count).filter(is_named).collect::<Vec<_>>()[..] {
            [gpu] if !chosen.contains(&gpu) => chosen.push(gpu),
            _ => break,
        }
    }
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_chooses_and_orders_gpus_up_to_its_first_bad_entry() {
        let chosen = |list| choose(list, 3).iter().map(|gpu| gpu.0).collect::<Vec<_>>();
        let by_uuid = format!("{},0", uuid_text(GpuId(1)));
        assert_eq!(chosen(None), [0, 1, 2]);
        assert_eq!(chosen(Some("2, 0")), [2, 0]);
        assert_eq!(chosen(Some(&by_uuid)), [1, 0]);
        for bad in ["1,3,0", "1,-1,0", "1,1,0", "1,,0", "1,GPU-6576"] {
            assert_eq!(chosen(Some(bad)), [1], "{bad}");
        }
        assert_eq!(chosen(Some("")), []);
    }
}
