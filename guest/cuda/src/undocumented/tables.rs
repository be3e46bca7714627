//! The tables of functions that NVIDIA's runtime and libraries get from `cuGetExportTable`.
//!
//! A table is known by a UUID. Most start with their size in bytes. An entry whose meaning is not
//! known holds a function that refuses, and names the table and the entry.

use std::sync::atomic::AtomicU32;

use evenbeat_guest_common::entry::{name_call, refuse};
use evenbeat_guest_common::ffi::{Handle, In, Out, Ptr};
use evenbeat_guest_common::status::{Error, Result, Status};

use super::handshake;
use crate::entry::{anywhere, in_context, query};
use crate::runtime::Runtime;
use crate::state::contexts::Destructor;
use crate::{context, current_context};

/// NVRTC asks for this, the driver's cache of compiled code, and does without it.
const COMPILER_CACHE: u128 = 0xda9151d3_3ae6cc41_a5c04f26_d533e328;

#[repr(transparent)]
struct Table<const N: usize>([*const (); N]);

// SAFETY: the pointers are to functions, or are sizes.
unsafe impl<const N: usize> Sync for Table<N> {}

/// Each table's UUID and length, and the entries that are known.
macro_rules! tables {
    ($($(#[$doc:meta])* $name:ident = $uuid:literal, $len:literal { $($index:literal: $function:ident),* })*) => {
        $(
            $(#[$doc])*
            static $name: Table<$len> = {
                let mut entries = tables!(@ $uuid, $len;
                    0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31
                    32 33 34 35 36 37 38 39 40 41 42 43 44 45 46 47 48 49 50 51 52 53 54 55 56 57 58 59
                    60 61 62 63 64 65 66 67 68 69 70 71 72 73 74 75 76 77 78 79 80 81 82 83 84 85 86 87
                    88 89 90 91 92 93 94 95 96 97 98);
                entries[0] = std::ptr::without_provenance(size_of::<[usize; $len]>());
                $(entries[$index] = $function as *const ();)*
                Table(entries)
            };
        )*

        fn find(uuid: u128) -> Option<Ptr> {
            match uuid {
                $($uuid => Some(Ptr::of(&$name)),)*
                _ => None,
            }
        }
    };
    (@ $uuid:literal, $len:literal; $($index:literal)*) => {{
        let numbered = [$(unknown::<$uuid, $index> as *const ()),*];
        *numbered.first_chunk::<$len>().unwrap()
    }};
}

tables! {
    RUNTIME = 0x6bd5fb6c_5bf4e74a_8987d939_12fd9df9, 13 {
        1: load_wrapper, 2: get_primary, 6: load_wrapper, 7: ignore, 8: load_fat_binary, 12: ignore
    }
    /// This one has no size.
    CONTEXT_STORAGE = 0xc693336e_1121df11_a8c368f3_55d89593, 4 { 0: store, 1: forget, 2: fetch }
    HANDSHAKE = 0xd4082055_bde6704b_8d34ba12_3c66e1f2, 3 { 1: shake_hands }
    /// The runtime reads flags here that say which calls a profiler wants to hear of.
    PROFILER = 0xa094798c_2e742e74_93f20800_200c0a66, 7 { 2: get_call_flags, 6: get_domain_flags }
    THREAD = 0x42d85a81_23f6cb47_8298f6e7_8a3aecdc, 3 { 2: get_current }
    CONTEXT_CHECKS = 0x263e8860_7cd26143_92f6bbd5_006dfa7e, 15 { 2: check_context, 3: ignore }
    /// It takes a line for the driver's log of errors, and there is none to read.
    LOG = 0xf8cff951_21468b4e_b9e2fb46_9e7c0dd9, 3 { 1: ignore }
    CONTEXTS = 0x21318c60_97143248_8ca641ff_7324c8f2, 93 {
        4: get_context_id, 39: get_stream_id, 51: find_stream
    }
    MODULES = 0x6e163fbe_b958444d_835ce182_aff1991e, 99 { 7: visit_functions }
    LAYOUT = 0x1734dc26_800d4745_8726c0f1_e7dd8bca, 17 { 4: get_layout, 13: free_layout }
}

pub fn get(table: Out<Ptr>, uuid: In<[u8; 16]>) -> Result {
    let uuid = u128::from_be_bytes(*uuid.get()?);
    table.set(find(uuid).unwrap_or_default())?;
    match find(uuid) {
        Some(_) => Ok(()),
        None if uuid == COMPILER_CACHE => Err(Error::NotSupported),
        None => Err(refuse(&format!("the driver's private table {uuid:032x}"))),
    }
}

extern "C" fn unknown<const UUID: u128, const INDEX: usize>() -> Status {
    refuse_entry(UUID, INDEX)
}

fn refuse_entry(uuid: u128, index: usize) -> Status {
    anywhere(|()| {
        Err(refuse(&format!("function {index} of the driver's private table {uuid:032x}")))
    })
}

/// For what concerns only the driver's own compilers, tools and log.
extern "C" fn ignore() -> Status {
    0
}

extern "C" fn load_wrapper(module: Out<Handle>, wrapper: In<u8>) -> Status {
    name_call("loading a module");
    in_context(|rt| crate::module::load_data(rt, module, wrapper, crate::jit::NO_OPTIONS))
}

extern "C" fn load_fat_binary(image: In<u8>, module: Out<Handle>) -> Status {
    load_wrapper(module, image)
}

/// It does not make the context active.
extern "C" fn get_primary(context: Out<Handle>, device: i32) -> Status {
    query(|rt| context.set(current_context::primary(rt.gpu(device)?)))
}

extern "C" fn store(context: Handle, key: Ptr, value: Ptr, destructor: Destructor) -> Status {
    query(|rt| rt.with_context(context, |it| _ = it.storage.0.insert(key, (value, destructor))))
}

extern "C" fn forget(context: Handle, key: Ptr) -> Status {
    query(|rt| rt.with_context(context, |it| _ = it.storage.0.remove(&key)))
}

extern "C" fn fetch(value: Out<Ptr>, context: Handle, key: Ptr) -> Status {
    query(|rt| {
        let found = rt.with_context(context, |it| it.storage.0.get(&key).map(|found| found.0))?;
        value.set(found.ok_or(Error::InvalidHandle)?)
    })
}

extern "C" fn shake_hands(question: u32, seconds: u64, answer: Out<[u8; 16]>) -> Status {
    let addresses = [Ptr::of(&RUNTIME).0, Ptr::of(&HANDSHAKE).0, HANDSHAKE.0[1].addr()];
    query(|rt| answer.set(handshake::answer(rt, question, seconds, addresses)))
}

extern "C" fn get_call_flags(flags: Out<Ptr>, count: Out<usize>) {
    static FLAGS: [AtomicU32; 1024] = [const { AtomicU32::new(0) }; 1024];
    flags.set_optional(Ptr::of(&FLAGS));
    count.set_optional(FLAGS.len());
}

extern "C" fn get_domain_flags(flags: Out<Ptr>, count: Out<usize>) {
    static FLAGS: [AtomicU32; 14] = [const { AtomicU32::new(0) }; 14];
    flags.set_optional(Ptr::of(&FLAGS));
    count.set_optional(FLAGS.len());
}

extern "C" fn get_current(context: Out<Handle>) -> Status {
    anywhere(|()| context.set(current_context::current()))
}

/// Whether a context, live or not, is part of another. None is.
extern "C" fn check_context(_: Handle, is_part: Out<u32>) -> Status {
    query(|_| is_part.set(0))
}

extern "C" fn get_context_id(context: Handle, id: Out<u64>) -> Status {
    query(|rt| context::get_id(rt, context, id))
}

/// cuSOLVER only passes what this gives to [`get_stream_id`], so it is one more than the id.
extern "C" fn find_stream(_: Handle, handle: Handle, found: Out<u64>) -> Status {
    in_context(|rt| found.set(rt.stream(handle)?.0.wrapping_add(1)))
}

extern "C" fn get_stream_id(_: Handle, found: u64, id: Out<u64>) -> Status {
    query(|_| id.set(found.wrapping_sub(1)))
}

/// Returns the number of a module's functions, and no error.
extern "C" fn visit_functions(
    _: Handle,
    module: Handle,
    visit: Option<extern "C" fn(Ptr, Handle)>,
    data: Ptr,
) -> u32 {
    let mut functions = Vec::new();
    query(|rt| rt.functions_of(module).map(|all| functions = all));
    visit.inspect(|visit| functions.iter().for_each(|function| visit(data, function.handle)));
    functions.len() as u32
}

/// cuBLAS fits its clusters to how the GPU groups its pairs of units. For each pair this gives the
/// number of its group, and its number within that.
extern "C" fn get_layout(groups: Out<Ptr>, ranks: Out<Ptr>) -> Status {
    in_context(|rt| {
        let pairs = layout(rt);
        for (out, of) in [(groups, 0), (ranks, 1)] {
            // SAFETY: any size may be asked for.
            let array = Ptr::of(unsafe { libc::calloc(pairs.len() + 1, 1) });
            out.set(array)?;
            pairs
                .iter()
                .enumerate()
                .try_for_each(|(at, pair)| Out::at(array).set_at(at, pair[of]))?;
        }
        Ok(())
    })
}

extern "C" fn free_layout(groups: Ptr, ranks: Ptr) -> Status {
    // SAFETY: the caller gives back what `get_layout` made.
    [groups, ranks].into_iter().for_each(|array| unsafe { libc::free(array.raw()) });
    0
}

fn layout(rt: &Runtime) -> Vec<[u8; 2]> {
    let gpu = rt.process.gpu(rt.current());
    let sizes = group_sizes(gpu.compute_units, |size| gpu.nvidia.resident_clusters(1, size));
    let groups = || (0..=u8::MAX).zip(&sizes);
    // The driver takes a pair from each group in turn, and then the pairs that are in none.
    let turns = (0..u8::MAX).flat_map(|rank| {
        groups()
            .filter(move |&(_, &size)| size > 2 && size > 2 * u32::from(rank))
            .map(move |(group, _)| [group, rank])
    });
    turns.chain(groups().filter(|&(_, &size)| size <= 2).map(|(group, _)| [group, 0])).collect()
}

/// The units in each group, largest first. A cluster lies within one group, so the counts of
/// clusters of each size give these away.
fn group_sizes(units: u32, clusters: impl Fn(u32) -> u32) -> Vec<u32> {
    let mut sizes = Vec::new();
    for size in (2..=units.min(u8::MAX.into())).rev().filter(|size| size % 2 == 0) {
        let explained: u32 = sizes.iter().map(|larger| larger / size).sum();
        let all = if size == 2 { units / 2 } else { clusters(size).min(units / size) };
        sizes.extend((explained..all).map(|_| size));
    }
    sizes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_h100s_counts_of_clusters_give_its_groups() {
        let counts = [132, 66, 39, 30, 22, 17, 15, 15, 9, 7, 7, 7, 7, 7, 7, 7, 2, 2];
        let sizes = group_sizes(132, |size| counts.get(size as usize - 1).copied().unwrap_or(0));
        assert_eq!(sizes, [18, 18, 16, 16, 16, 16, 16, 8, 2, 2, 2, 2]);
    }
}
