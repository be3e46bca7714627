//! How a program names GPUs: which it sees, which is current, and their UUIDs and bus IDs.

use std::cell::Cell;

use evenbeat_guest::GpuId;

thread_local! {
    static CURRENT: Cell<Option<GpuId>> = const { Cell::new(None) };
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

/// A GPU's UUID, as `nvidia-smi` writes it.
pub fn uuid_text(gpu: GpuId) -> String {
    let digits = format!("{:032x}", u128::from_be_bytes(uuid(gpu)));
    let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|group| &digits[group]);
    format!("GPU-{}", groups.join("-"))
}

/// The GPU that this thread has chosen, if it has.
pub(crate) fn chosen() -> Option<GpuId> {
    CURRENT.get()
}

/// The GPUs that a list such as `HIP_VISIBLE_DEVICES` makes visible. Its entries are numbers or
/// UUIDs, and it ends before the first that does not name one further GPU.
pub(crate) fn choose(list: Option<&str>, count: usize) -> Vec<GpuId> {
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
