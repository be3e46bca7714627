//! What AMD's runtime says of a GPU, beyond what every vendor's does.

use serde::{Deserialize, Serialize};

use super::{DeviceInfo, GpuId};

/// The answers that a HIP program may ask for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AmdInfo {
    /// By the numbers of `hipDeviceAttribute_t` from [`FIRST`](Self::FIRST) on, for the whole GPU.
    pub attributes: Vec<Option<i32>>,
}

impl AmdInfo {
    /// Where the attributes that only AMD has begin.
    pub const FIRST: u32 = 10_000;
    /// `hipDeviceAttributeAsicRevision`.
    pub const REVISION: u32 = 10_012;
    /// `hipDeviceAttributePhysicalMultiProcessorCount`.
    pub const ALL_UNITS: u32 = 10_015;
    /// `hipDeviceAttributeNumberOfXccs`.
    pub const DIES: u32 = 10_018;
    /// `hipDeviceAttributeMaxAvailableVgprsPerThread`.
    pub const THREAD_REGISTERS: u32 = 10_019;
    /// `hipDeviceAttributePciChipId`.
    pub const CHIP: u32 = 10_020;

    /// The value of an attribute, if the server's runtime knows it.
    pub fn attribute(&self, number: u32) -> Option<u32> {
        let value = *self.attributes.get(number.checked_sub(Self::FIRST)? as usize)?;
        value.map(i32::cast_unsigned)
    }
}

/// What a kernel takes from a compute unit. The client offers a cooperative grid by it, and the worker
/// accepts one by it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AmdKernel {
    /// Threads in one of its waves.
    pub wave_size: u32,
    /// The vector registers that the GPU hands each thread. Assembly may ask for more than it declares.
    pub vector_registers: u32,
    /// The scalar registers of each wave.
    pub scalar_registers: u32,
    /// Whether a block keeps to one CU of a pair, and so to two of a unit's SIMDs.
    pub keeps_to_one_cu: bool,
}

impl AmdKernel {
    /// Its threads that one unit has the registers and the room for.
    pub fn resident_threads(self, gpu: &DeviceInfo) -> u32 {
        const SCALAR_REGISTERS: u32 = 800;
        let wave = self.wave_size.max(1);
        // From gfx10 on, each wave has all the scalar registers that it can name.
        let by_scalar = match gpu.numbers().0 {
            ..=9 => (SCALAR_REGISTERS / 16 / self.scalar_registers.div_ceil(16).max(1)).min(8),
            _ => 16,
        };
        let waves = gpu.waves_by_registers(wave, self.vector_registers).min(by_scalar).max(1);
        let simds = if self.keeps_to_one_cu { 2 } else { 4 };
        gpu.unit_threads.min(wave.saturating_mul(waves * simds))
    }

    /// The blocks that one unit holds at once, if each has that many threads and bytes of shared memory.
    pub fn resident_blocks(self, gpu: &DeviceInfo, threads: u32, shared_bytes: u64) -> u32 {
        let wave = self.wave_size.max(1);
        let granule = if matches!(gpu.numbers(), (9, 5, _)) { 1280 } else { 512 };
        let by_threads = self.resident_threads(gpu) / wave / threads.div_ceil(wave).max(1);
        let by_shared = u64::from(gpu.unit_shared_bytes / granule)
            .checked_div(shared_bytes.div_ceil(granule.into()));
        by_shared.map_or(by_threads, |blocks| by_threads.min(blocks as u32))
    }
}

/// The numbers in a target's name: `gfx90a` is 9, 0 and 10.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AmdArchitecture {
    /// The generation.
    pub major: u32,
    /// The family within it.
    pub minor: u32,
    /// The processor within that.
    pub stepping: u32,
}

impl AmdArchitecture {
    /// It is all zeros for what is no target of AMD's.
    pub fn of(target: &str) -> Self {
        let parse = || {
            let digits = target.split(':').next()?.strip_prefix("gfx")?;
            let (major, rest) = digits.split_at_checked(digits.len().checked_sub(2)?)?;
            let rest = u32::from_str_radix(rest, 16).ok()?;
            let major = major.parse::<u8>().ok()?.into();
            Some(Self { major, minor: rest >> 4, stepping: rest & 0xf })
        };
        parse().unwrap_or_default()
    }

    /// `gcnArch`.
    pub fn number(self) -> u32 {
        self.major * 100 + self.minor * 10 + self.stepping
    }
}

impl GpuId {
    /// Its node in ROCm's topology, where the CPU comes first.
    pub fn node(self) -> u32 {
        u32::from(self.0) + 1
    }

    /// What stands for its serial number in ROCm. A program is not told the real one.
    pub fn serial(self) -> u64 {
        u64::from_be_bytes(*b"evenbea\0") + u64::from(self.0)
    }
}

/// A program's ROCm may be newer than the server's. So what that cannot say of an AMD GPU follows from
/// its target.
impl DeviceInfo {
    /// The waves that one of a unit's four SIMDs has the vector registers for. Those are handed out in
    /// eights, but on RDNA in 64ths of them all.
    pub fn waves_by_registers(&self, wave_size: u32, registers: u32) -> u32 {
        let all = self.unit_registers / 4 / wave_size.max(1);
        let granule = if self.arch.starts_with("gfx1") { (all / 64).max(1) } else { 8 };
        all / granule / registers.div_ceil(granule).max(1)
    }

    /// Its dies, which AMD calls XCCs.
    pub fn dies(&self) -> u32 {
        let units = self.amd.attribute(AmdInfo::ALL_UNITS).unwrap_or(0);
        let die_units: &[u32] = match self.numbers() {
            (9, 4, _) => &[38, 20, 16],
            (9, 5, _) => &[32],
            _ => &[],
        };
        let by_units = die_units.iter().find(|&&each| units.is_multiple_of(each));
        let said = self.amd.attribute(AmdInfo::DIES);
        said.or(by_units.map(|each| units / each)).unwrap_or(1).max(1)
    }

    /// The vector registers that one thread can name.
    pub fn thread_registers(&self) -> u32 {
        self.amd.attribute(AmdInfo::THREAD_REGISTERS).unwrap_or(match self.numbers() {
            (9, 0, 10) | (9, 4.., _) => 512,
            (12, 5, _) => 1024,
            _ => 256,
        })
    }

    /// Its PCI device ID. A simulated GPU has that of a common product with its target.
    pub fn chip(&self) -> u32 {
        self.amd.attribute(AmdInfo::CHIP).unwrap_or(match self.numbers() {
            (9, 0, 10) => 0x740f,
            (9, 4, 2) => 0x74a1,
            (9, 5, 0) => 0x75a0,
            (11, 0, 0) => 0x744c,
            (12, 0, 1) => 0x7550,
            _ => 0,
        })
    }

    /// Its CUs, as all of ROCm but HIP counts them. From gfx10 on, HIP's unit is a pair.
    pub fn cus(&self) -> u32 {
        self.compute_units.saturating_mul(self.unit_cus())
    }

    /// The SIMDs of one CU.
    pub fn cu_simds(&self) -> u32 {
        4 / self.unit_cus()
    }

    /// The waves that one CU holds.
    pub fn cu_waves(&self) -> u32 {
        self.unit_threads / self.wave_size.max(1) / self.unit_cus()
    }

    fn unit_cus(&self) -> u32 {
        if self.numbers().0 >= 10 { 2 } else { 1 }
    }

    fn numbers(&self) -> (u32, u32, u32) {
        let AmdArchitecture { major, minor, stepping } = AmdArchitecture::of(&self.arch);
        (major, minor, stepping)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_gives_its_numbers() {
        let targets =
            ["gfx90a:sramecc+:xnack-", "gfx942", "gfx1100", "gfx", "gfx9é", "gfx9999999900"];
        let numbers = targets.map(|target| AmdArchitecture::of(target).number());
        assert_eq!(numbers, [910, 942, 1100, 0, 0, 0]);
    }

    #[test]
    fn the_servers_answers_come_before_those_that_follow_from_the_target() {
        let answers = |arch: &str, said: &[(u32, i32)]| {
            let mut gpu = DeviceInfo { arch: arch.into(), ..DeviceInfo::default() };
            let value = |number| said.iter().find(|it| it.0 == number).map(|it| it.1);
            gpu.amd.attributes = (AmdInfo::FIRST..=AmdInfo::CHIP).map(value).collect();
            [gpu.dies(), gpu.thread_registers(), gpu.chip()]
        };
        assert_eq!(answers("gfx942", &[(10_015, 304)]), [8, 512, 0x74a1]);
        assert_eq!(answers("gfx942", &[(10_015, 80), (10_020, 0x74a2)]), [4, 512, 0x74a2]);
        assert_eq!(answers("gfx950", &[(10_015, 256), (10_018, 2)]), [2, 512, 0x75a0]);
        assert_eq!(answers("gfx1100", &[(10_015, 48)]), [1, 256, 0x744c]);
    }

    #[test]
    fn each_thing_that_a_kernel_takes_can_limit_its_blocks() {
        let blocks = |arch: &str, kernel: AmdKernel, shared_bytes| {
            let gpu = DeviceInfo {
                arch: arch.into(),
                unit_threads: 2048,
                unit_registers: 128 << 10,
                unit_shared_bytes: 64 << 10,
                ..Default::default()
            };
            kernel.resident_blocks(&gpu, 200, shared_bytes)
        };
        let small = AmdKernel { wave_size: 64, scalar_registers: 96, ..Default::default() };
        let scalar = AmdKernel { scalar_registers: 97, ..small };
        assert_eq!(blocks("gfx942", small, 0), 8);
        assert_eq!(blocks("gfx942", scalar, 0), 7);
        assert_eq!(blocks("gfx942", AmdKernel { vector_registers: 129, ..small }, 0), 3);
        assert_eq!(blocks("gfx942", small, 21_845), 2);
        assert_eq!(blocks("gfx942", small, u64::MAX), 0);
        let narrow = AmdKernel { wave_size: 32, ..scalar };
        assert_eq!(blocks("gfx1100", narrow, 0), 9);
        assert_eq!(blocks("gfx1100", AmdKernel { keeps_to_one_cu: true, ..narrow }, 0), 4);
    }

    #[test]
    fn registers_are_handed_out_as_each_architecture_does() {
        let gpu = |arch: &str, unit_registers| DeviceInfo {
            arch: arch.into(),
            unit_registers,
            ..Default::default()
        };
        assert_eq!(gpu("gfx1100", 192 << 10).waves_by_registers(32, 100), 1536 / 120);
        assert_eq!(gpu("gfx1030", 128 << 10).waves_by_registers(32, 100), 1024 / 112);
        assert_eq!(gpu("gfx942", 128 << 10).waves_by_registers(64, 100), 512 / 104);
    }
}
