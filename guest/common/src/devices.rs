//! The calls on a GPU as a whole.

use std::sync::atomic::Ordering;

use evenbeat_guest::{GpuId, Kind, StreamId, lock};

use crate::abi::Abi;
use crate::ffi::{In, Out, Ptr, require};
use crate::gpu_choice::{pci_bus_id, serial_digits, uuid};
use crate::runtime::Runtime;
use crate::status::{Error, Result};

impl Runtime {
    /// Waits for all of a GPU's streams.
    pub fn synchronize(&self, gpu: GpuId) -> Result {
        self.process.captures().refuse_in(|stream| stream.gpu() == gpu)?;
        self.process.streams().synchronize_gpu(gpu)?;
        self.trim_pools()
    }

    /// The same, for those in the context of a null stream.
    pub fn synchronize_context(&self, null: StreamId) -> Result {
        let inside = self.streams_in(null);
        self.process.captures().refuse_in(|stream| inside.contains(&stream))?;
        self.process.streams().synchronize_context(null)?;
        self.trim_pools()
    }

    /// The program's streams in that context.
    pub fn streams_in(&self, null: StreamId) -> Vec<StreamId> {
        lock(&self.streams).iter().filter(|(_, it)| it.null == null).map(|(&id, _)| id).collect()
    }

    /// Frees all that the program has on a GPU, but its modules and the memory that `stays`.
    pub fn reset(&self, gpu: GpuId, stays: impl Fn(Ptr) -> bool) -> Result {
        self.process.streams().synchronize_gpu(gpu)?;
        let streams: Vec<_> =
            lock(&self.streams).keys().copied().filter(|id| id.gpu() == gpu).collect();
        streams.into_iter().try_for_each(|stream| self.destroy_stream(stream))?;
        lock(&self.pools).forget(&self.process, gpu)?;
        lock(&self.virtual_memory).forget(self, gpu)?;
        self.forget_textures(gpu);
        for buffer in
            self.process.addresses().all_buffers()?.into_iter().filter(|buffer| buffer.gpu == gpu)
        {
            lock(&self.buffer_settings).remove(&buffer.id);
            match buffer.kind {
                Kind::Global => {}
                _ if stays(buffer.extent.addr.into()) => {}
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
    out.set(rt.gpu(device).map(if rt.abi == Abi::Cuda { uuid } else { serial_digits })?)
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
    let numbers = |id: &str| {
        let mut numbers =
            Vec::from_iter(id.rsplit([':', '.']).map(|it| u32::from_str_radix(it, 16)));
        // The domain may be left out.
        numbers.extend((numbers.len() == 3).then_some(Ok(0)));
        numbers
    };
    let id = numbers(&id.name()?);
    let gpu = rt.gpus().find(|&gpu| numbers(&pci_bus_id(gpu)) == id).ok_or(Error::InvalidValue)?;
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
