//! A program for the tests of the command, which goes past the limit that its argument names. It
//! prints the refusal, and then checks that its session still works.

use std::error::Error;

use evenbeat::{Session, Work};

fn main() -> Result<(), Box<dyn Error>> {
    let session = Session::inherit()?;
    let gpu = session.gpu();
    let stream = session.gpu().stream()?;
    let refusal = match std::env::args().nth(1).as_deref() {
        Some("arena") => stream.zeros::<u8>(gpu.memory_bytes() as usize + 1).err(),
        Some("module") => {
            let mut image = vec![0; (256 << 20) + 1];
            let probe = include_bytes!("../../backend-common/conformance/code/probe.gfx90a.hsaco");
            image[..probe.len()].copy_from_slice(probe);
            gpu.load(&image).err()
        }
        Some("expanded") => gpu.load(&compressed_gigabyte(1 << 30)).err(),
        Some("understated") => gpu.load(&compressed_gigabyte(1 << 20)).err(),
        Some("streams") => hoard(|| gpu.stream()),
        Some("events") => hoard(|| stream.record()),
        Some("nodes") => {
            let mut graph = gpu.graph()?;
            hoard(|| graph.add(Work::empty(), &[]))
        }
        _ => {
            return Err(
                "usage: exceed arena|module|expanded|understated|streams|events|nodes".into()
            );
        }
    };
    println!("{}", refusal.ok_or("there was no refusal")?);
    assert_eq!(stream.download(&stream.upload(&[7_u32])?)?, [7]);
    Ok(())
}

fn hoard<T, E>(make: impl FnMut() -> Result<T, E>) -> Option<E> {
    std::iter::repeat_with(make).collect::<Result<Vec<_>, _>>().err()
}

/// A compressed bundle of 32 KiB that states a size. Its one entry is Zstandard's runs of zeros.
fn compressed_gigabyte(stated: u32) -> Vec<u8> {
    let frame = [0x28, 0xb5, 0x2f, 0xfd, 0x00, 0x38];
    let run = [0x02, 0x00, 0x10, 0];
    let header = [&b"CCOB\x01\x00\x01\x00"[..], &stated.to_le_bytes(), &[0; 8]].concat();
    let id = b"hipv4-amdgcn-amd-amdhsa--gfx90a";
    let numbers = [1, 4096, 512 << 20, id.len() as u64].map(u64::to_le_bytes);
    let index = [b"__CLANG_OFFLOAD_BUNDLE__", numbers.as_flattened(), id].concat();
    let raw_block = &((index.len() as u32) << 3).to_le_bytes()[..3];
    [&header[..], &frame, raw_block, &index, &run.repeat(8191), &[0x03, 0x00, 0x10, 0]].concat()
}
