//! Stores that earlier releases wrote must open.

use evenbeat_core::device::Key;
use evenbeat_core::keys::{Cipher, nonce};
use evenbeat_core::store::MANIFEST;
use evenbeat_runtime::HostCipher;
use evenbeat_sim_session::store::SimStores;

use crate::{encrypted, sent};

/// Each store's name and manifest. The client's key is all ones, the server's all twos, and the
/// session's randomness all threes for the code and all fours for the upload.
const VERSION_1: [(&str, &[u8]); 2] = [
    ("code", include_bytes!("../../../fixtures/store-1/code.manifest")),
    ("keep-fixture@0", include_bytes!("../../../fixtures/store-1/keep.manifest")),
];

/// It is both the code and the upload.
fn content() -> Vec<u8> {
    (0..40_000_u32).map(|index| (index % 251) as u8).collect()
}

/// A pack of one block, made as `docs/store.md` says, since a megabyte of noise is a poor fixture.
fn pack(fresh: u8, at: usize) -> (String, Vec<u8>) {
    let derive = |label: &[u8]| HostCipher::derive(&Key([fresh; 32]), label);
    let mut block = vec![0; 1 << 20];
    block[at..][..40_000].copy_from_slice(&content());
    let mac = HostCipher::new(&derive(b"pack")).seal(nonce(0), &[], &mut block);
    let id: String = derive(b"salt").0[..16].iter().map(|byte| format!("{byte:02x}")).collect();
    (format!("pack-{id}"), [&block[..], &mac].concat())
}

#[test]
fn version_1_opens_whole() {
    let mut stores = SimStores::new(Some("fixture"));
    // Code runs up from a pack's start, and uploads down from its end in steps of 256 bytes.
    for ((name, manifest), pack) in
        VERSION_1.into_iter().zip([pack(3, 0), pack(4, (1 << 20) - 40_192)])
    {
        let disk = stores.disks.entry(name.into()).or_default();
        disk.files.get_mut().extend([(MANIFEST.into(), manifest.into()), pack]);
    }
    let sim = stores.run(encrypted(), |sim| {
        // It is no code that a driver takes.
        assert!(sim.load(content().leak()).is_err());
        let stream = sim.stream();
        let region = sim.allocate(40_000);
        sim.upload(stream, region, &content());
        assert!(sim.read(stream, region) == content());
    });
    let mut held = vec![0; 40_000];
    sim.nodes[0].workspace.bytes.read(0, &mut held).unwrap();
    assert!(held == content() && sent(&sim) == (0, 0));
}
