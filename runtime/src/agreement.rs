//! X25519 between a client and each of its workers, and between the workers of one server.
//!
//! The server's main process derives a secret for each flow from TLS, and passes [`Share`]s on. Both ends
//! of the flow mix that secret with what they have agreed, so its keys are never in the process that
//! faces the network. Nothing authenticates a share but that process, which could put in its own.

use std::collections::BTreeMap;
use std::sync::Arc;

use aws_lc_rs::agreement::{PrivateKey, UnparsedPublicKey, X25519, agree};
use aws_lc_rs::hkdf::{HKDF_SHA256, Salt};
use evenbeat_core::device::Key;
use evenbeat_core::keys::Agreements;
use evenbeat_core::restart::Generation;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::random;

/// A party's public key.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Share(pub(crate) [u8; 32]);

/// A key of one session's client, or of one worker.
pub(crate) struct Party {
    secret: PrivateKey,
    pub(crate) share: Share,
}

/// What a client has agreed with each worker that one GPU has had.
pub(crate) struct WorkerKeys {
    client: Arc<Party>,
    /// There are at most 65,536 generations. One flow may still be opening an earlier one's records.
    agreed: Mutex<BTreeMap<Generation, Key>>,
}

impl Party {
    pub(crate) fn new() -> Self {
        let secret = PrivateKey::generate(&X25519).expect("the system has a random generator");
        let public = secret.compute_public_key().expect("an X25519 key has a public half");
        let share = Share(public.as_ref().try_into().expect("which has 32 bytes"));
        Self { secret, share }
    }

    /// A share that is no key gives a random result, under which nothing will verify.
    pub(crate) fn agree(&self, other: Share) -> Key {
        let both = [self.share.0.min(other.0), self.share.0.max(other.0)];
        let extract = |shared: &[u8]| {
            let secret = Salt::new(HKDF_SHA256, both.as_flattened()).extract(shared);
            let mut key = Key([0; 32]);
            secret.expand(&[b"evenbeat agreed"], HKDF_SHA256)?.fill(&mut key.0).map(|()| key)
        };
        let other = UnparsedPublicKey::new(&X25519, other.0);
        agree(&self.secret, other, aws_lc_rs::error::Unspecified, extract)
            .unwrap_or_else(|_| Key(random()))
    }
}

impl WorkerKeys {
    pub(crate) fn new(client: &Arc<Party>, first_worker: Share) -> Arc<Self> {
        let agreed = Mutex::new([(Generation::default(), client.agree(first_worker))].into());
        Arc::new(Self { client: Arc::clone(client), agreed })
    }
}

impl Agreements for WorkerKeys {
    fn on_share(&self, generation: Generation, share: &[u8]) {
        if let Ok(share) = share.try_into().map(Share) {
            self.agreed.lock().entry(generation).or_insert_with(|| self.client.agree(share));
        }
    }

    fn agreed(&self, generation: Generation) -> Key {
        self.agreed.lock().get(&generation).cloned().unwrap_or_else(|| Key(random()))
    }
}

#[cfg(test)]
mod tests {
    use evenbeat_core::codec::encode;
    use evenbeat_core::device::Direction;
    use evenbeat_core::keys::{Chain, FlowSecrets, bind};
    use evenbeat_core::params::{Connection, SessionParams};
    use evenbeat_core::record::{BodyCipher, HEAD_BYTES, Header};
    use evenbeat_core::store::{Salt, StoreKeys, StoreSecret};

    use super::*;
    use crate::HostCipher;

    #[test]
    fn data_opens_for_its_own_worker_and_not_with_what_the_server_or_another_worker_has() {
        let flow = SessionParams::default().flow(Connection::Data(0), Direction::Up);
        let from_tls =
            || FlowSecrets::derive::<HostCipher>(&Key([1; 32]), 0, flow.connection, flow.direction);
        let client = Arc::new(Party::new());
        let workers = [(); 2].map(|()| Party::new());
        let keys = WorkerKeys::new(&client, workers[0].share);
        keys.on_share(Generation(1), &workers[1].share.0);
        keys.on_share(Generation(1), &Party::new().share.0);
        let mut cipher = BodyCipher::<HostCipher>::with_agreements(flow, &from_tls(), keys);
        let restarted = from_tls().restarts.advance::<HostCipher>(Generation(1)).unwrap();
        for (generation, servers) in [(0, from_tls().gpu), (1, restarted)] {
            let mut record = [7; 64];
            let header =
                Header { used: 16, generation: Generation(generation), ..Header::default() };
            cipher.seal(header, &mut record);
            let opens = |secret: &Key| {
                let mut copy = record;
                Chain::<HostCipher>::new(secret, &flow).open(0, &[], &mut copy[HEAD_BYTES..])
            };
            let of = |worker: &Party| bind::<HostCipher>(&servers, &worker.agree(client.share));
            assert!(!opens(&servers));
            assert_eq!(
                workers.each_ref().map(|it| opens(&of(it))),
                [0, 1].map(|it| it == generation)
            );
        }
    }

    #[test]
    fn each_of_a_stores_keys_is_masked_and_comes_back_for_its_worker_alone() {
        let secret = StoreSecret::new::<HostCipher>(&Key([1; 32]), &[2; 32]);
        let keys = secret.keys::<HostCipher>("keep-a@0", Salt([3; 32]), &Key([4; 32]));
        let masked = keys.clone().masked::<HostCipher>(&Key([5; 32]));
        let same_parts = |other: &StoreKeys| {
            let [ours, theirs] = [&keys, other].map(encode);
            ours.chunks(32).zip(theirs.chunks(32)).map(|(a, b)| a == b).collect::<Vec<_>>()
        };
        // The third part is a salt, which is public.
        assert_eq!(same_parts(&masked), [false, false, true, false, false]);
        assert_eq!(
            same_parts(&masked.clone().masked::<HostCipher>(&Key([6; 32]))),
            same_parts(&masked)
        );
        assert_eq!(same_parts(&masked.masked::<HostCipher>(&Key([5; 32]))), [true; 5]);
    }

    #[test]
    fn a_share_of_low_order_gives_no_key_that_its_sender_knows() {
        let party = Party::new();
        assert_ne!(party.agree(Share([0; 32])).0, party.agree(Share([0; 32])).0);
    }
}
