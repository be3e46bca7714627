//! Intel's signed tables, TCB Info and QE Identity, which say what firmware is up to date. No other status
//! is accepted.

use aws_lc_rs::signature::ECDSA_P256_SHA256_FIXED;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use x509_cert::attr::AttributeTypeAndValue as Pair;
use x509_cert::der::asn1::{Any, ObjectIdentifier as Oid};
use x509_cert::der::{DateTime, Decode};

use crate::certificates::{Certificate, Trust, Vendor, require_signature};
use crate::error::{Check, Result};
use crate::reader::field;

/// The extension in which a PCK's certificate describes its platform.
pub(crate) const PLATFORM: Oid = Oid::new_unwrap("1.2.840.113741.1.13.1");

// The quoting enclave's report.
const MISC: usize = 16;
const ATTRIBUTES: usize = 48;
const SIGNER: usize = 128;
const PRODUCT: usize = 256;
const SVN: usize = 258;
const DEBUG: u8 = 2;

/// Both tables, verified.
pub(crate) struct Tables {
    platforms: Table<TcbInfo>,
    enclave: Table<QeIdentity>,
}

/// What Intel has certified of a platform.
pub(crate) struct Platform {
    family: Vec<u8>,
    pce_id: Vec<u8>,
    svn: [u8; 16],
    pce_svn: u16,
}

#[derive(Deserialize)]
struct Signed<'a> {
    #[serde(borrow, rename = "tcbInfo", alias = "enclaveIdentity")]
    table: &'a RawValue,
    signature: Hex,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Table<T> {
    id: String,
    version: u32,
    issue_date: String,
    next_update: String,
    tcb_evaluation_data_number: u32,
    #[serde(flatten)]
    body: T,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct TcbInfo {
    fmspc: Hex,
    pce_id: Hex,
    tdx_module: Identity,
    #[serde(default)]
    tdx_module_identities: Vec<Module>,
    tcb_levels: Vec<Level<PlatformSvn>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct QeIdentity {
    #[serde(flatten)]
    identity: Identity,
    miscselect: Hex,
    miscselect_mask: Hex,
    isvprodid: u16,
    tcb_levels: Vec<Level<CodeSvn>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Module {
    id: String,
    #[serde(flatten)]
    identity: Identity,
    tcb_levels: Vec<Level<CodeSvn>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Identity {
    mrsigner: Hex,
    attributes: Hex,
    attributes_mask: Hex,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Level<T> {
    tcb: T,
    tcb_status: String,
}

#[derive(Deserialize)]
struct PlatformSvn {
    sgxtcbcomponents: [Component; 16],
    pcesvn: u16,
    tdxtcbcomponents: [Component; 16],
}

#[derive(Deserialize)]
struct Component {
    svn: u8,
}

#[derive(Deserialize)]
struct CodeSvn {
    isvsvn: u16,
}

#[derive(Deserialize)]
struct Hex(#[serde(with = "hex")] Vec<u8>);

impl Tables {
    pub(crate) fn verify(tcb: &[u8], qe: &[u8], chain: &[u8], trust: &Trust) -> Result<Self> {
        // A platform's own key is one step further from the root, and so cannot sign these.
        let signer = trust.leaf(chain, Vendor::Intel, 2)?;
        Ok(Self {
            platforms: Table::verify(tcb, "Intel's TCB Info", ("TDX", 3), &signer, trust)?,
            enclave: Table::verify(qe, "Intel's QE Identity", ("TD_QE", 2), &signer, trust)?,
        })
    }

    /// Intel raises this with each round of fixes, and publishes the older tables for a while too.
    pub(crate) fn evaluation(&self) -> u32 {
        self.platforms.tcb_evaluation_data_number.min(self.enclave.tcb_evaluation_data_number)
    }

    pub(crate) fn check_enclave(&self, report: &[u8]) -> Result<()> {
        let table = &self.enclave.body;
        let attributes = field::<16>(report, ATTRIBUTES)?;
        Check::Mode.require(attributes[0] & DEBUG == 0, "the quoting enclave is in debug mode")?;
        let is_intels = table.identity.fits(&field::<32>(report, SIGNER)?, &attributes)
            && is_masked(&field::<4>(report, MISC)?, &table.miscselect_mask, &table.miscselect)
            && u16::from_le_bytes(field(report, PRODUCT)?) == table.isvprodid;
        Check::Certificate.require(is_intels, "the quoting enclave is not Intel's")?;
        let svn = u16::from_le_bytes(field(report, SVN)?);
        require_up_to_date(&table.tcb_levels, |least| svn >= least.isvsvn, "the quoting enclave")
    }

    /// `svn` starts with the TDX module's security version, and its major version.
    pub(crate) fn check_platform(
        &self,
        platform: &Platform,
        svn: [u8; 16],
        (signer, attributes): ([u8; 48], [u8; 8]),
    ) -> Result<()> {
        let table = &self.platforms.body;
        let is_its_own = table.fmspc.0 == platform.family && table.pce_id.0 == platform.pce_id;
        Check::Certificate.require(is_its_own, "the TCB Info is for another platform")?;
        let (identity, judged) = match svn[1] {
            0 => (&table.tdx_module, 0),
            major => {
                let id = format!("TDX_{major:02X}");
                let mut modules = table.tdx_module_identities.iter();
                let module = modules.find(|module| module.id.eq_ignore_ascii_case(&id));
                let module =
                    module.ok_or_else(|| Check::Firmware.fails("an unknown TDX module"))?;
                let reaches = |least: &CodeSvn| u16::from(svn[0]) >= least.isvsvn;
                require_up_to_date(&module.tcb_levels, reaches, "the TDX module")?;
                (&module.identity, 2)
            }
        };
        let is_intels = identity.fits(&signer, &attributes) && attributes == [0; 8];
        Check::Certificate.require(is_intels, "the TDX module is not Intel's")?;
        let all_reach = |found: &[u8], least: &[Component]| {
            found.iter().zip(least).all(|(&found, least)| found >= least.svn)
        };
        let reaches = |least: &PlatformSvn| {
            all_reach(&platform.svn, &least.sgxtcbcomponents)
                && platform.pce_svn >= least.pcesvn
                && all_reach(&svn[judged..], &least.tdxtcbcomponents[judged..])
        };
        require_up_to_date(&table.tcb_levels, reaches, "the platform")
    }
}

impl<T: DeserializeOwned> Table<T> {
    fn verify(
        json: &[u8],
        name: &str,
        (id, version): (&str, u32),
        signer: &Certificate,
        trust: &Trust,
    ) -> Result<Self> {
        let malformed = || Check::Format.fails(format_args!("{name} does not decode"));
        let Signed { table, signature } = serde_json::from_slice(json).map_err(|_| malformed())?;
        let text = table.get().as_bytes();
        require_signature(&ECDSA_P256_SHA256_FIXED, signer.key(), text, &signature.0, name)?;
        let table: Self = serde_json::from_slice(text).map_err(|_| malformed())?;
        let otherwise = format_args!("{name} is not for {id}, in version {version}");
        Check::Format.require(table.id == id && table.version == version, otherwise)?;
        let time = |text: &str| text.parse::<DateTime>().map_err(|_| malformed());
        let dates = [time(&table.issue_date)?, time(&table.next_update)?];
        trust.check_dates(dates.map(|date| date.unix_duration()), name)?;
        Ok(table)
    }
}

impl Identity {
    fn fits(&self, signer: &[u8], attributes: &[u8]) -> bool {
        self.mrsigner.0 == signer && is_masked(attributes, &self.attributes_mask, &self.attributes)
    }
}

impl Platform {
    pub(crate) fn of(pck: &Certificate) -> Result<Self> {
        let read = || {
            let pairs = Vec::<Pair>::from_der(pck.extension(PLATFORM)?).ok()?;
            let versions: Vec<Pair> = value(&pairs, PLATFORM, 2)?.decode_as().ok()?;
            let version = |arc| value(&versions, PLATFORM.push_arc(2).ok()?, arc);
            let mut svn = [0; 16];
            for (arc, part) in (1..).zip(&mut svn) {
                *part = version(arc)?.decode_as().ok()?;
            }
            Some(Self {
                family: value(&pairs, PLATFORM, 4)?.value().into(),
                pce_id: value(&pairs, PLATFORM, 3)?.value().into(),
                svn,
                pce_svn: version(17)?.decode_as().ok()?,
            })
        };
        read().ok_or_else(|| Check::Certificate.fails("the PCK does not describe its platform"))
    }
}

fn value(pairs: &[Pair], parent: Oid, arc: u32) -> Option<&Any> {
    let id = parent.push_arc(arc).ok()?;
    pairs.iter().find(|pair| pair.oid == id).map(|pair| &pair.value)
}

fn is_masked(found: &[u8], Hex(mask): &Hex, Hex(expected): &Hex) -> bool {
    found.len() == mask.len()
        && found.iter().zip(mask).map(|(found, mask)| found & mask).eq(expected.iter().copied())
}

/// The levels go from the newest to the oldest, and the first that is reached gives the status.
fn require_up_to_date<T>(
    levels: &[Level<T>],
    reaches: impl Fn(&T) -> bool,
    what: &str,
) -> Result<()> {
    let level = levels.iter().find(|level| reaches(&level.tcb));
    let status = level.map_or("older than any that it lists", |level| &level.tcb_status);
    Check::Firmware.require(status == "UpToDate", format_args!("Intel rates {what} as {status}"))
}
