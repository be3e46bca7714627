//! Target IDs, and which code runs on which GPU.

use std::fmt;
use std::str::FromStr;

use evenbeat_core::device::AmdArchitecture;

use crate::Error;

/// A processor and its features, as in `gfx90a:sramecc+:xnack-`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    /// A processor, such as `gfx90a`, or a family, such as `gfx9-4-generic`.
    pub processor: String,
    /// Whether SRAM has error correction. Code with `None` runs either way.
    pub sramecc: Option<bool>,
    /// Whether page faults are retried. Code with `None` runs either way.
    pub xnack: Option<bool>,
}

impl Target {
    /// Whether code for this target runs on a GPU.
    pub fn runs_on(&self, gpu: &Target) -> bool {
        self.fit(gpu).is_some()
    }

    /// How closely code for this target suits a GPU, if it runs there. Higher is closer.
    pub(crate) fn fit(&self, gpu: &Target) -> Option<u8> {
        let in_family = FAMILIES.iter().any(|(family, members)| {
            *family == self.processor && members.contains(&gpu.processor.as_str())
        });
        let processor = if self.processor == gpu.processor { 4 } else { in_family.then_some(0)? };
        let feature =
            |code: Option<bool>, gpu| code.map_or(Some(0), |_| (code == gpu).then_some(1));
        Some(processor + feature(self.sramecc, gpu.sramecc)? + feature(self.xnack, gpu.xnack)?)
    }

    /// The numbers of its processor, or of the first in its family.
    pub(crate) fn architecture(&self) -> AmdArchitecture {
        let family = FAMILIES.iter().find(|(family, _)| *family == self.processor);
        AmdArchitecture::of(family.map_or(&self.processor, |(_, members)| members[0]))
    }

    /// A processor with no features.
    pub(crate) fn bare(processor: &str) -> Self {
        Self { processor: processor.into(), sramecc: None, xnack: None }
    }

    /// The targets whose code runs on this GPU, the closest first.
    pub(crate) fn suited_targets(&self) -> Vec<Self> {
        let families = FAMILIES.iter().filter(|(_, members)| members.contains(&&*self.processor));
        let mut all = Vec::new();
        for processor in [&*self.processor].into_iter().chain(families.map(|(name, _)| *name)) {
            for sramecc in [self.sramecc, None] {
                for xnack in [self.xnack, None] {
                    let target = Self { sramecc, xnack, ..Self::bare(processor) };
                    all.extend((!all.contains(&target)).then_some(target));
                }
            }
        }
        all
    }

    /// Each processor, with the features that those which have any usually have.
    pub(crate) fn usual_gpus() -> impl Iterator<Item = Self> {
        let names = PROCESSORS.iter().map(|(_, name)| format!("gfx{name}"));
        names.map(|processor| Self { processor, sramecc: Some(true), xnack: Some(false) })
    }

    /// The target in the flags of an ELF header.
    pub(crate) fn from_flags(flags: u32, version: u8) -> Self {
        let machine = flags as u8;
        let processor = match PROCESSORS.iter().find(|(number, _)| *number == machine) {
            Some((_, name)) => format!("gfx{name}"),
            None => format!("gfx-unknown-{machine:#x}"),
        };
        if version == 3 {
            // One bit cannot tell "off" from "this processor has no such feature".
            let on = |bit: u32| (flags >> bit & 1 == 1).then_some(true);
            return Self { processor, sramecc: on(9), xnack: on(8) };
        }
        let setting = |shift: u32| (flags >> shift & 2 != 0).then_some(flags >> shift & 1 == 1);
        Self { processor, sramecc: setting(10), xnack: setting(8) }
    }
}

/// Also takes an ID behind its triple, as in `amdgcn-amd-amdhsa--gfx942`.
impl FromStr for Target {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let unsupported = || Error::Unsupported(format!("the target {text:?}"));
        let mut parts = text[text.find("gfx").ok_or_else(unsupported)?..].split(':');
        let processor = parts.next().unwrap_or_default().to_owned();
        let mut target = Self { processor, sramecc: None, xnack: None };
        for feature in parts {
            match feature {
                "sramecc+" | "sramecc-" => target.sramecc = Some(feature.ends_with('+')),
                "xnack+" | "xnack-" => target.xnack = Some(feature.ends_with('+')),
                _ => return Err(unsupported()),
            }
        }
        Ok(target)
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.processor)?;
        for (name, setting) in [("sramecc", self.sramecc), ("xnack", self.xnack)] {
            if let Some(on) = setting {
                write!(f, ":{name}{}", if on { '+' } else { '-' })?;
            }
        }
        Ok(())
    }
}

#[rustfmt::skip]
const FAMILIES: &[(&str, &[&str])] = &[
    ("gfx9-generic", &["gfx900", "gfx902", "gfx904", "gfx906", "gfx909", "gfx90c"]),
    ("gfx9-4-generic", &["gfx940", "gfx941", "gfx942", "gfx950"]),
    ("gfx10-1-generic", &["gfx1010", "gfx1011", "gfx1012", "gfx1013"]),
    ("gfx10-3-generic", &[
        "gfx1030", "gfx1031", "gfx1032", "gfx1033", "gfx1034", "gfx1035", "gfx1036",
    ]),
    ("gfx11-generic", &[
        "gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153",
    ]),
    ("gfx12-generic", &["gfx1200", "gfx1201"]),
    ("gfx12-5-generic", &["gfx1250", "gfx1251"]),
];

/// The values of `EF_AMDGPU_MACH`, from gfx8 on.
#[rustfmt::skip]
const PROCESSORS: &[(u8, &str)] = &[
    (0x28, "801"), (0x29, "802"), (0x2a, "803"), (0x2b, "810"), (0x2c, "900"), (0x2d, "902"),
    (0x2e, "904"), (0x2f, "906"), (0x30, "908"), (0x31, "909"), (0x32, "90c"), (0x33, "1010"),
    (0x34, "1011"), (0x35, "1012"), (0x36, "1030"), (0x37, "1031"), (0x38, "1032"), (0x39, "1033"),
    (0x3c, "805"), (0x3d, "1035"), (0x3e, "1034"), (0x3f, "90a"), (0x40, "940"), (0x41, "1100"),
    (0x42, "1013"), (0x43, "1150"), (0x44, "1103"), (0x45, "1036"), (0x46, "1101"), (0x47, "1102"),
    (0x48, "1200"), (0x4a, "1151"), (0x4b, "941"), (0x4c, "942"), (0x4e, "1201"), (0x4f, "950"),
    (0x51, "9-generic"), (0x52, "10-1-generic"), (0x53, "10-3-generic"), (0x54, "11-generic"),
    (0x55, "1152"), (0x58, "1153"), (0x59, "12-generic"), (0x5f, "9-4-generic"),
    (0x49, "1250"), (0x50, "1310"), (0x5a, "1251"), (0x5b, "12-5-generic"), (0x5c, "1172"),
    (0x5d, "1170"), (0x5e, "1171"),
];
