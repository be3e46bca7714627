//! Chains of certificates: their roots, signatures, dates and revocation.
//!
//! The vendors' chains are not the web's. AMD's have a serial number of zero and spell out a default, and
//! only some certificates of a chain have a revocation list. So a chain is taken in the order given, and
//! `x509-cert` and `aws-lc-rs` are called on each link.

use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::signature::{self, UnparsedPublicKey, VerificationAlgorithm};
use rustls_pki_types::CertificateDer;
use rustls_pki_types::pem::PemObject;
use x509_cert::crl::CertificateList;
use x509_cert::der::asn1::{AnyRef, BitString, ObjectIdentifier as Oid};
use x509_cert::der::oid::AssociatedOid;
use x509_cert::der::{Decode, Reader, SliceReader};
use x509_cert::ext::Extension;
use x509_cert::ext::pkix::{BasicConstraints, CrlDistributionPoints, KeyUsage};
use x509_cert::{AlgorithmIdentifier, TbsCertificate};

use crate::error::{Check, Result};

pub(crate) const ECDSA_SHA256: Oid = Oid::new_unwrap("1.2.840.10045.4.3.2");
pub(crate) const ECDSA_SHA384: Oid = Oid::new_unwrap("1.2.840.10045.4.3.3");
const RSA_PSS: Oid = Oid::new_unwrap("1.2.840.113549.1.1.10");

const P384_KEY_BYTES: usize = 97;
const MOST_LISTS: usize = 16;
const LONGEST_CHAIN: usize = 6;

/// Whose signatures count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Roots {
    /// AMD's, Intel's and NVIDIA's, each for its own hardware.
    Vendors,
    /// Only the simulator's, whose secret key is public.
    Test,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Vendor {
    Amd,
    Intel,
    Nvidia,
}

/// What chains are held to.
pub(crate) struct Trust {
    roots: Roots,
    lists: Vec<(CertificateList, Vec<u8>)>,
    now: Duration,
}

pub(crate) struct Certificate {
    parsed: x509_cert::Certificate,
    der: Vec<u8>,
}

impl Vendor {
    /// The SHA-256 of each root certificate.
    fn roots(self) -> &'static [&'static str] {
        match self {
            // ARK-Milan, ARK-Genoa and ARK-Turin.
            Self::Amd => &[
                "69d063b45344d26a2e94e1f4210de49ef555308287d4c174445c95639a540bcd",
                "4c6598d19c18719c5dfd4a7d335f674e5bfe1d8f800cea2cf270c10d103db2f1",
                "1f084161a44bb6d93778a904877d4819cafa5d05ef4193b2ded9dd9c73dd3f6a",
            ],
            // Intel SGX Root CA.
            Self::Intel => &["44a0196b2b99f889b8e149e95b807a350e7424964399e885a7cbb8ccfab674d3"],
            // NVIDIA Device Identity CA.
            Self::Nvidia => &["102bf659d5419614c9d8e6aecebc80454eb26b1df6a769ac720b9a690b167b48"],
        }
    }
}

impl Trust {
    pub(crate) fn new(roots: Roots, lists: &[Vec<u8>], now: Duration) -> Result<Self> {
        let otherwise = format_args!("it has over {MOST_LISTS} revocation lists");
        Check::Format.require(lists.len() <= MOST_LISTS, otherwise)?;
        let parse = |der: &Vec<u8>| match CertificateList::from_der(der) {
            Ok(list) => Ok((list, der.clone())),
            Err(error) => Err(Check::Format.fails(format_args!("a revocation list: {error}"))),
        };
        Ok(Self { roots, lists: lists.iter().map(parse).collect::<Result<_>>()?, now })
    }

    /// Verifies a chain of exactly `len` certificates, and gives its leaf.
    pub(crate) fn leaf(&self, pem: &[u8], vendor: Vendor, len: usize) -> Result<Certificate> {
        let mut chain = read_chain(pem)?;
        let Some(root) = chain.last().filter(|_| chain.len() == len) else {
            let why = format!("a chain does not have {len} certificates, from leaf to root");
            return Err(Check::Certificate.fails(why));
        };
        self.check_root(root, vendor)?;
        // From the root down, so that each link is checked with a key that is trusted.
        for (depth, subject) in chain.iter().enumerate().rev() {
            let issuer = chain.get(depth + 1).unwrap_or(root);
            subject.check_role(depth)?;
            subject.check_issuer(issuer)?;
            let dates = subject.fields().validity();
            let dates = [dates.not_before, dates.not_after].map(|it| it.to_unix_duration());
            self.check_dates(dates, &subject.name())?;
            if depth + 1 < len {
                self.check_revocation(subject, issuer)?;
            }
        }
        Ok(chain.swap_remove(0))
    }

    pub(crate) fn check_dates(&self, [from, until]: [Duration; 2], what: &str) -> Result<()> {
        Check::Expiry.require(from <= self.now, format_args!("{what} is not valid yet"))?;
        Check::Expiry.require(self.now <= until, format_args!("{what} has expired"))
    }

    fn check_root(&self, root: &Certificate, vendor: Vendor) -> Result<()> {
        let is_test = root.key() == crate::simulated::root_key();
        let hash = hex::encode(digest(&SHA256, &root.der));
        let why = match self.roots {
            Roots::Test if is_test => return Ok(()),
            Roots::Vendors if vendor.roots().contains(&hash.as_str()) => return Ok(()),
            Roots::Test => "the policy has `test-root`, and so trusts no other".into(),
            Roots::Vendors if is_test => "it is simulated, under the test root".into(),
            Roots::Vendors => format!("{} is not a pinned root of its vendor", root.name()),
        };
        Err(Check::Root.fails(why))
    }

    /// A certificate that says where its list is published needs a current one.
    fn check_revocation(&self, subject: &Certificate, issuer: &Certificate) -> Result<()> {
        let mut is_covered = subject.extension(CrlDistributionPoints::OID).is_none();
        for (list, der) in &self.lists {
            let fields = &list.tbs_cert_list;
            if fields.issuer != *issuer.fields().subject()
                || !issuer.has_signed(der, &fields.signature, &list.signature)
            {
                continue;
            }
            let mut revoked = fields.revoked_certificates.iter().flatten();
            if revoked.any(|entry| entry.serial_number == *subject.fields().serial_number()) {
                return Err(Check::Revocation.fails(format_args!("{} is revoked", subject.name())));
            }
            // A critical extension would narrow what the list covers.
            is_covered |= !fields.crl_extensions.iter().flatten().any(|it| it.critical)
                && fields.this_update.to_unix_duration() <= self.now
                && fields.next_update.is_some_and(|next| self.now <= next.to_unix_duration());
        }
        let otherwise = format_args!("the server has no current list from {}", issuer.name());
        Check::Revocation.require(is_covered, otherwise)
    }
}

/// Verifies nothing.
pub(crate) fn read_chain(pem: &[u8]) -> Result<Vec<Certificate>> {
    let chain = CertificateDer::pem_slice_iter(pem).take(LONGEST_CHAIN).map(|der| {
        let der = der.map_err(|_| Check::Format.fails("a chain is not in PEM"))?.to_vec();
        match x509_cert::Certificate::from_der(&der) {
            Ok(parsed) => Ok(Certificate { parsed, der }),
            Err(error) => Err(Check::Format.fails(format_args!("a certificate: {error}"))),
        }
    });
    chain.collect()
}

impl Certificate {
    /// Its subject's common name, in quotes.
    pub(crate) fn name(&self) -> String {
        let subject = self.fields().subject().to_string();
        let name = subject.split(',').find_map(|part| part.strip_prefix("CN=")).unwrap_or("");
        format!("{:?}", name.chars().take(64).collect::<String>())
    }

    pub(crate) fn extension(&self, id: Oid) -> Option<&[u8]> {
        self.extensions().find(|it| it.extn_id == id).map(|it| it.extn_value.as_bytes())
    }

    pub(crate) fn key(&self) -> &[u8] {
        self.fields().subject_public_key_info().subject_public_key.raw_bytes()
    }

    fn fields(&self) -> &TbsCertificate {
        self.parsed.tbs_certificate()
    }

    fn extensions(&self) -> impl Iterator<Item = &Extension> {
        self.fields().extensions().into_iter().flatten()
    }

    /// `depth` is the number of certificates below this one.
    fn check_role(&self, depth: usize) -> Result<()> {
        let name = self.name();
        let bad = |_| Check::Format.fails(format_args!("an extension of {name} does not decode"));
        let limits = self.fields().get_extension::<BasicConstraints>().map_err(bad)?;
        let usage = self.fields().get_extension::<KeyUsage>().map_err(bad)?.map(|it| it.1);
        let authority = limits.map(|it| it.1).filter(|limits| limits.ca);
        let fits = match (depth.checked_sub(1), authority) {
            (None, None) => usage.is_none_or(|usage| usage.digital_signature()),
            (Some(between), Some(limits)) => {
                usage.is_none_or(|usage| usage.key_cert_sign())
                    && limits.path_len_constraint.is_none_or(|most| between <= most.into())
            }
            _ => false,
        };
        Check::Certificate.require(fits, format_args!("{name} may not sign what it does"))?;
        let known = [BasicConstraints::OID, KeyUsage::OID];
        let is_known = self.extensions().all(|it| !it.critical || known.contains(&it.extn_id));
        Check::Certificate.require(is_known, format_args!("{name} has an unknown critical part"))
    }

    fn check_issuer(&self, issuer: &Self) -> Result<()> {
        let is_signed = self.fields().issuer() == issuer.fields().subject()
            && self.fields().signature() == self.parsed.signature_algorithm()
            && issuer.has_signed(&self.der, self.fields().signature(), self.parsed.signature());
        let otherwise = format_args!("{} is not signed by {}", self.name(), issuer.name());
        Check::Signature.require(is_signed, otherwise)
    }

    /// `der` is a certificate or a list. Its first part is signed as it came, and not as it would be encoded.
    fn has_signed(&self, der: &[u8], by: &AlgorithmIdentifier, signature: &BitString) -> bool {
        let algorithm: &dyn VerificationAlgorithm = match by.oid {
            // NVIDIA signs its lists so.
            ECDSA_SHA256 if self.key().len() == P384_KEY_BYTES => {
                &signature::ECDSA_P384_SHA256_ASN1
            }
            ECDSA_SHA256 => &signature::ECDSA_P256_SHA256_ASN1,
            ECDSA_SHA384 => &signature::ECDSA_P384_SHA384_ASN1,
            RSA_PSS => &signature::RSA_PSS_2048_8192_SHA384,
            _ => return false,
        };
        let parts = AnyRef::from_der(der).and_then(|whole| SliceReader::new(whole.value()));
        let signed = parts.and_then(|mut parts| parts.tlv_bytes()).ok();
        signed.zip(signature.as_bytes()).is_some_and(|(signed, signature)| {
            require_signature(algorithm, self.key(), signed, signature, "").is_ok()
        })
    }
}

pub(crate) fn require_signature(
    algorithm: &'static dyn VerificationAlgorithm,
    key: &[u8],
    signed: &[u8],
    signature: &[u8],
    what: &str,
) -> Result<()> {
    let is_right = UnparsedPublicKey::new(algorithm, key).verify(signed, signature).is_ok();
    Check::Signature.require(is_right, format_args!("{what} is not as it was signed"))
}
