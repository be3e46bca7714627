//! What a user accepts of a server, and the file that says so.

use std::collections::{BTreeMap, BTreeSet};
use std::str::FromStr;
use std::time::Duration;

use serde::Deserialize;
use toml::Spanned;

use crate::certificates::{Roots, Trust};
use crate::claims::{Claims, CpuClaims, GpuClaims, SnpClaims, SnpFirmware, TdxClaims, Version};
use crate::error::{Check, Rejection};
use crate::evidence::{Challenge, Evidence};

const VERSION: u32 = 1;

/// What a server must prove. It is parsed from TOML.
#[derive(Clone, Debug)]
pub struct Policy(File);

/// What is wrong with a policy's text.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct PolicyError(String);

#[derive(Deserialize)]
struct Versioned {
    version: Spanned<u32>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct File {
    #[serde(rename = "version")]
    _version: u32,
    #[serde(default)]
    test_root: bool,
    #[serde(default)]
    image_holds_evenbeat: bool,
    snp: Option<Snp>,
    tdx: Option<Tdx>,
    #[serde(default)]
    gpu: Gpu,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct Snp {
    measurements: Hashes,
    #[serde(default)]
    least_firmware: SnpFirmware,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct Tdx {
    measurements: Hashes,
    rtmr0: Option<Hashes>,
    rtmr1: Option<Hashes>,
    rtmr2: Option<Hashes>,
    rtmr3: Option<Hashes>,
    least_svn: Option<Digits<16>>,
    #[serde(default)]
    least_evaluation: u32,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct Gpu {
    least_driver: Option<Version>,
    least_vbios: Option<Version>,
    #[serde(default)]
    measurements: BTreeMap<Block, Hashes>,
}

/// The values of which a measurement must be one. There is at least one.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Vec<Digits<48>>")]
struct Hashes(Vec<Digits<48>>);

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
struct Digits<const N: usize>([u8; N]);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
struct Block(u8);

impl Policy {
    /// Verifies the evidence of a server with a number of GPUs, and holds it to this policy. `now`
    /// counts from 1970.
    pub fn admit(
        &self,
        evidence: &Evidence,
        challenge: &Challenge,
        gpus: usize,
        now: Duration,
    ) -> Result<Claims, Rejection> {
        let claims = evidence.verify(challenge, gpus, self.roots(), now)?;
        self.check_cpu(&claims.cpu).map_err(|why| why.of("the CPU"))?;
        for (place, gpu) in claims.gpus.iter().enumerate() {
            self.check_gpu(gpu).map_err(|why| why.of(format_args!("GPU {place}")))?;
        }
        Ok(claims)
    }

    /// The same for the CPU's evidence alone, where no GPU will be used.
    pub fn admit_cpu(
        &self,
        evidence: &Evidence,
        challenge: &Challenge,
        now: Duration,
    ) -> Result<(), Rejection> {
        let trust = Trust::new(self.roots(), &evidence.revocations, now)?;
        let claims = evidence.cpu.verify(&challenge.report_data(&[]), &trust);
        claims.and_then(|claims| self.check_cpu(&claims)).map_err(|why| why.of("the CPU"))
    }

    /// Whose signatures it trusts.
    pub fn roots(&self) -> Roots {
        if self.0.test_root { Roots::Test } else { Roots::Vendors }
    }

    /// Whether its writer says that the measurements cover evenbeat and its configuration. No evidence
    /// can show that.
    pub fn image_holds_evenbeat(&self) -> bool {
        self.0.image_holds_evenbeat
    }

    /// The text of one that admits just what was seen, or the same on newer firmware.
    pub fn text_for(claims: &Claims) -> String {
        let mut text = format!(
            "# This trusts what one server showed. Compare it with the values of your own image.\n\
             version = {VERSION}\n\
             # Make this true only if the measurements cover evenbeat and its configuration.\n\
             image-holds-evenbeat = false\n"
        );
        if claims.roots == Roots::Test {
            text += "# Anyone can forge evidence under the simulator's root.\ntest-root = true\n";
        }
        match &claims.cpu {
            CpuClaims::Snp(SnpClaims { measurement, firmware }) => {
                text += &format!("\n[snp]\nmeasurements = {}\n", list([measurement]));
                text += &format!("least-firmware = {firmware}\n");
            }
            CpuClaims::Tdx(tdx) => {
                text += &format!("\n[tdx]\nmeasurements = {}\n", list([&tdx.measurement]));
                for (index, register) in tdx.registers.iter().enumerate() {
                    text += &format!("rtmr{index} = {}\n", list([register]));
                }
                text += &format!("least-svn = \"{}\"\n", hex::encode(tdx.svn));
                text += &format!("least-evaluation = {}\n", tdx.evaluation);
            }
        }
        let least = |key, of: fn(&GpuClaims) -> &Version| {
            let all = claims.gpus.iter().map(of);
            let least = all.reduce(|least, next| if next.reaches(least) { least } else { next });
            least.map(|version| format!("least-{key} = \"{version}\"\n")).unwrap_or_default()
        };
        text += "\n[gpu]\n";
        text += &least("driver", |gpu| &gpu.driver);
        text += &least("vbios", |gpu| &gpu.vbios);
        text += "\n[gpu.measurements]\n";
        for block in 0..=u8::MAX {
            let seen = claims.gpus.iter().map(|gpu| gpu.measurements.get(&block));
            if let Some(seen) = seen.collect::<Option<BTreeSet<_>>>() {
                text += &format!("{block} = {}\n", list(seen));
            }
        }
        text
    }

    pub(crate) fn check_cpu(&self, claims: &CpuClaims) -> Result<(), Rejection> {
        let lacks = |kind| Check::Measurement.fails(format_args!("the policy has no [{kind}]"));
        match claims {
            CpuClaims::Snp(it) => self.0.snp.as_ref().ok_or_else(|| lacks("snp"))?.check(it),
            CpuClaims::Tdx(it) => self.0.tdx.as_ref().ok_or_else(|| lacks("tdx"))?.check(it),
        }
    }

    pub(crate) fn check_gpu(&self, claims: &GpuClaims) -> Result<(), Rejection> {
        let Gpu { least_driver, least_vbios, measurements } = &self.0.gpu;
        let versions =
            [("driver", &claims.driver, least_driver), ("VBIOS", &claims.vbios, least_vbios)];
        for (name, found, least) in versions {
            if let Some(least) = least {
                let otherwise = format_args!("its {name} is {found}, below the policy's {least}");
                Check::Firmware.require(found.reaches(least), otherwise)?;
            }
        }
        measurements.iter().try_for_each(|(Block(block), allowed)| {
            let lacks = || Check::Measurement.fails(format_args!("it has no block {block}"));
            let found = claims.measurements.get(block).ok_or_else(lacks)?;
            allowed.check(found, &format!("block {block}"))
        })
    }
}

impl FromStr for Policy {
    type Err = PolicyError;

    fn from_str(text: &str) -> Result<Self, PolicyError> {
        let at = |offset, words: &str| {
            let line = 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
            PolicyError(format!("line {line}: {words}"))
        };
        let syntax = |error: toml::de::Error| {
            at(error.span().map_or(0, |span| span.start), error.message().trim_end())
        };
        // The version comes first, since a later format would otherwise fail on its new keys.
        let Versioned { version } = toml::from_str(text).map_err(syntax)?;
        if *version.get_ref() != VERSION {
            let found = version.get_ref();
            let words =
                format!("this is format version {found}, and this evenbeat reads {VERSION}");
            return Err(at(version.span().start, &words));
        }
        let file: File = toml::from_str(text).map_err(syntax)?;
        let lacks_boot = |tdx: &Tdx| tdx.registers()[..3].iter().any(|it| it.is_none());
        let lacks_firmware = |snp: &Snp| snp.least_firmware == SnpFirmware::default();
        if file.snp.is_none() && file.tdx.is_none() {
            Err(PolicyError("it needs [snp] or [tdx], or it would admit no server".into()))
        } else if file.image_holds_evenbeat && file.tdx.as_ref().is_some_and(lacks_boot) {
            let words = "`image-holds-evenbeat` needs `rtmr0`, `rtmr1` and `rtmr2` in [tdx], \
                         since `measurements` covers only the VM's firmware";
            Err(PolicyError(words.into()))
        } else if file.image_holds_evenbeat && file.snp.as_ref().is_some_and(lacks_firmware) {
            let words = "`image-holds-evenbeat` needs `least-firmware` in [snp], \
                         since AMD also certifies firmware with known faults";
            Err(PolicyError(words.into()))
        } else if file.image_holds_evenbeat && file.gpu.measurements.is_empty() {
            let words = "`image-holds-evenbeat` needs [gpu.measurements], \
                         since the host can sway what a driver says of a GPU's mode";
            Err(PolicyError(words.into()))
        } else {
            Ok(Self(file))
        }
    }
}

impl Snp {
    fn check(&self, SnpClaims { measurement, firmware }: &SnpClaims) -> Result<(), Rejection> {
        let least = self.least_firmware;
        let otherwise = format_args!("it is {firmware}, below the policy's {least}");
        Check::Firmware.require(firmware.oldest(least) == least, otherwise)?;
        self.measurements.check(measurement, "the launch measurement")
    }
}

impl Tdx {
    fn registers(&self) -> [Option<&Hashes>; 4] {
        [&self.rtmr0, &self.rtmr1, &self.rtmr2, &self.rtmr3].map(Option::as_ref)
    }

    fn check(&self, claims: &TdxClaims) -> Result<(), Rejection> {
        let least = self.least_svn.as_ref().map_or([0; 16], |digits| digits.0);
        let reaches = claims.svn.iter().zip(least).all(|(&found, least)| found >= least);
        let otherwise = format!("its SVN is {}, below `least-svn`", hex::encode(claims.svn));
        Check::Firmware.require(reaches, otherwise)?;
        let number = claims.evaluation;
        let otherwise =
            format_args!("Intel's tables are number {number}, below `least-evaluation`");
        Check::Firmware.require(number >= self.least_evaluation, otherwise)?;
        self.measurements.check(&claims.measurement, "MRTD")?;
        for (index, (allowed, found)) in self.registers().iter().zip(&claims.registers).enumerate()
        {
            allowed.map_or(Ok(()), |allowed| allowed.check(found, &format!("RTMR {index}")))?;
        }
        Ok(())
    }
}

impl Hashes {
    fn check(&self, found: &[u8; 48], name: &str) -> Result<(), Rejection> {
        let otherwise = format!("the policy does not list {name}, {}", hex::encode(found));
        Check::Measurement.require(self.0.iter().any(|allowed| allowed.0 == *found), otherwise)
    }
}

impl TryFrom<Vec<Digits<48>>> for Hashes {
    type Error = &'static str;

    fn try_from(all: Vec<Digits<48>>) -> Result<Self, Self::Error> {
        if all.is_empty() { Err("an empty list would admit no server") } else { Ok(Self(all)) }
    }
}

impl<const N: usize> TryFrom<String> for Digits<N> {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let mut bytes = [0; N];
        let decoded = hex::decode_to_slice(text.trim().trim_start_matches("0x"), &mut bytes);
        decoded.map(|()| Self(bytes)).map_err(|_| format!("expected {} hexadecimal digits", 2 * N))
    }
}

impl TryFrom<String> for Block {
    type Error = &'static str;

    /// Each has one spelling, so that no entry can silently replace another.
    fn try_from(text: String) -> Result<Self, Self::Error> {
        let number = text.parse().ok().filter(|number: &u8| number.to_string() == text);
        number.map(Self).ok_or("expected the number of a block, up to 255 with no leading zero")
    }
}

fn list<'a>(hashes: impl IntoIterator<Item = &'a [u8; 48]>) -> String {
    format!("{:?}", hashes.into_iter().map(hex::encode).collect::<Vec<_>>())
}
