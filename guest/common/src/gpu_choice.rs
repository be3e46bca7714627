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

/// A GPU's UUID in CUDA.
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

/// A GPU's UUID, as `rocminfo` writes it.
pub fn serial_text(gpu: GpuId) -> String {
    format!("GPU-{:016x}", gpu.serial())
}

/// Its UUID in HIP, which is the digits of that. Programs turn one into the other.
pub fn serial_digits(gpu: GpuId) -> [u8; 16] {
    *serial_text(gpu).as_bytes().last_chunk().expect("it has 16 digits")
}

/// Those of a session's GPUs that ROCm's lowest layer shows. HIP chooses among these.
pub fn visible_to_rocm(count: usize) -> Vec<GpuId> {
    choose_by(&["ROCR_VISIBLE_DEVICES"], GpuId::all(count).collect())
}

/// Those that the first of some variables makes visible, or all if none is set.
pub(crate) fn choose_by(variables: &[&str], among: Vec<GpuId>) -> Vec<GpuId> {
    let list = variables.iter().find_map(std::env::var_os);
    list.map(|list| choose(&list.to_string_lossy(), &among)).unwrap_or(among)
}

/// A list's entries are numbers or UUIDs, and it ends before the first that does not name one further
/// GPU.
fn choose(list: &str, among: &[GpuId]) -> Vec<GpuId> {
    let mut chosen = Vec::new();
    for name in list.split(',').map(str::trim) {
        let is_named = |gpu: &GpuId| match name.parse::<usize>() {
            Ok(number) => among.get(number) == Some(gpu),
            Err(_) => {
                let uuids = [uuid_text(*gpu), serial_text(*gpu)];
                name.starts_with("GPU-") && uuids.iter().any(|uuid| uuid.starts_with(name))
            }
        };
        match among.iter().copied().filter(is_named).collect::<Vec<_>>()[..] {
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
        let all = [0, 1, 2].map(GpuId);
        let chosen = |list| choose(list, &all).iter().map(|gpu| gpu.0).collect::<Vec<_>>();
        let by_uuid = format!("{},0,{}", uuid_text(GpuId(1)), serial_text(GpuId(2)));
        assert_eq!(chosen("2, 0"), [2, 0]);
        assert_eq!(chosen(&by_uuid), [1, 0, 2]);
        for bad in ["1,3,0", "1,-1,0", "1,1,0", "1,,0", "1,GPU-6576"] {
            assert_eq!(chosen(bad), [1], "{bad}");
        }
        assert_eq!(chosen(""), []);
        assert_eq!(choose("1", &[GpuId(2), GpuId(0)]), [GpuId(0)]);
    }
}
