//! TLS 1.3 with pinned raw public keys, a post-quantum hybrid exchange, and no resumption.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::{CryptoProvider, aws_lc_rs as provider, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{AlwaysResolvesServerRawPublicKeys, NoServerSessionStorage};
use rustls::sign::CertifiedKey;
use rustls::{
    CertificateError, ClientConfig, ClientConnection, DigitallySignedStruct, DistinguishedName,
    Error, ServerConfig, ServerConnection, SignatureScheme,
};

use crate::identity::{PublicKey, SecretKey};

/// What a SubjectPublicKeyInfo holds in front of an Ed25519 key (RFC 8410).
const SPKI_PREFIX: &[u8] = b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00";

/// How a verifier rejects a key. The peer gets the alert `access_denied`.
pub(crate) const UNKNOWN_KEY: Error =
    Error::InvalidCertificate(CertificateError::ApplicationVerificationFailure);

pub(crate) fn client(key: &SecretKey, server: PublicKey) -> Result<ClientConnection, Error> {
    let mut config = ClientConfig::builder_with_provider(crypto())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Pinned([server].into())))
        .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(certified(
            key,
        )?)));
    config.resumption = Resumption::disabled();
    config.enable_sni = false;
    ClientConnection::new(Arc::new(config), ServerName::try_from("evenbeat").expect("a valid name"))
}

pub(crate) fn server(
    key: &SecretKey,
    clients: Arc<[PublicKey]>,
) -> Result<ServerConnection, Error> {
    let mut config = ServerConfig::builder_with_provider(crypto())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_client_cert_verifier(Arc::new(Pinned(clients)))
        .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(certified(key)?)));
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    ServerConnection::new(Arc::new(config))
}

/// The key in what a peer presented.
pub(crate) fn public_key(presented: &CertificateDer<'_>) -> Option<PublicKey> {
    presented.strip_prefix(SPKI_PREFIX)?.try_into().ok().map(PublicKey)
}

fn crypto() -> Arc<CryptoProvider> {
    Arc::new(CryptoProvider {
        cipher_suites: vec![provider::cipher_suite::TLS13_AES_256_GCM_SHA384],
        kx_groups: vec![provider::kx_group::X25519MLKEM768],
        ..provider::default_provider()
    })
}

fn certified(key: &SecretKey) -> Result<Arc<CertifiedKey>, Error> {
    let document = key.pair().to_pkcs8v1().map_err(|error| Error::General(error.to_string()))?;
    let signer = provider::sign::any_eddsa_type(&PrivatePkcs8KeyDer::from(document.as_ref()))?;
    Ok(Arc::new(CertifiedKey::new(vec![[SPKI_PREFIX, &key.public().0].concat().into()], signer)))
}

/// Accepts these keys and no others.
#[derive(Debug)]
struct Pinned(Arc<[PublicKey]>);

impl Pinned {
    fn check(&self, presented: &CertificateDer<'_>) -> Result<(), Error> {
        public_key(presented).filter(|key| self.0.contains(key)).map(drop).ok_or(UNKNOWN_KEY)
    }
}

/// The methods that both of rustls's verifier traits have.
macro_rules! verify_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            presented: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let algorithms = crypto().signature_verification_algorithms;
            verify_tls13_signature_with_raw_key(
                message,
                &presented.as_ref().into(),
                signature,
                &algorithms,
            )
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        presented: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(presented).map(|()| ServerCertVerified::assertion())
    }

    verify_signatures!();
}

impl ClientCertVerifier for Pinned {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        presented: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(presented).map(|()| ClientCertVerified::assertion())
    }

    verify_signatures!();
}
