use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use super::*;

const SEED: u64 = 17;

/// Both ends.
struct Pair(LaunchEncoder, LaunchDecoder);

impl Pair {
    fn new() -> Self {
        Self(LaunchEncoder::new(), LaunchDecoder::new())
    }

    /// Checks that a launch arrives as it was sent, and returns its message.
    fn carry(&mut self, launch: &Launch) -> Vec<u8> {
        let queue = QueueId::try_from(launch.kernel as u8 % 13).unwrap();
        let message = self.0.encode(queue, launch);
        assert!(LaunchDecoder::takes(message));
        assert!(self.1.decode(message) == Some((queue, launch.clone())), "seed {SEED}");
        message.to_vec()
    }
}

fn plain(kernel: u32, args: Vec<u8>) -> Launch {
    Launch::plain(ModuleId(1), kernel, [640, 1, 1], [128, 1, 1], args.into())
}

fn noise(seed: u64, len: usize) -> Vec<u8> {
    let byte = |at: u64| ((seed << 20 | at).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 29) as u8;
    (0..len as u64).map(byte).collect()
}

fn any_launch() -> impl Strategy<Value = Launch> {
    let len = prop_oneof![0..20_usize, Just(100), Just(4001), Just(ARGUMENT_BYTES)];
    let fields = any::<([u32; 3], [u32; 3], [u16; 3], [u8; 3], u32, bool)>();
    (any::<u32>(), any::<u32>(), fields, len, any::<u64>()).prop_map(
        |(module, kernel, fields, len, seed)| {
            let (grid, block, short_by, cluster, shared_bytes, cooperative) = fields;
            let plain =
                Launch::plain(ModuleId(module), kernel, grid, block, noise(seed, len).into());
            let owner = Owner(short_by[0].reverse_bits());
            Launch { short_by, cluster, shared_bytes, cooperative, owner, ..plain }
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 32,
        rng_seed: RngSeed::Fixed(SEED),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_launch_arrives_as_it_was_sent(
        mut launches in vec(any_launch(), 1..6),
        steps in vec((any::<Index>(), vec(any::<(Index, u8)>(), 0..4)), 0..400),
    ) {
        let mut pair = Pair::new();
        for (which, changes) in steps {
            let launch = which.get_mut(&mut launches);
            let mut args = launch.args.to_vec();
            for (at, byte) in changes {
                match at.index(args.len() + 1) {
                    at if at < args.len() => args[at] = byte,
                    _ => launch.grid[0] = byte.into(),
                }
            }
            launch.args = args.into();
            pair.carry(launch);
        }
    }

    #[test]
    fn a_damaged_message_is_refused_or_gives_a_launch_within_the_limit(
        damage in vec(any::<(Index, u8, Index)>(), 200),
    ) {
        let mut pair = Pair::new();
        let messages = [1, 2].map(|seed| pair.carry(&plain(0, noise(seed, 5).repeat(3))));
        for (round, (at, byte, len)) in damage.into_iter().enumerate() {
            let mut message = messages[round % 2].clone();
            *at.get_mut(&mut message) = byte;
            message.truncate(len.index(2 * message.len()));
            let launch = pair.1.decode(&message);
            prop_assert!(launch.is_none_or(|(_, launch)| launch.args.len() <= ARGUMENT_BYTES));
        }
    }
}

#[test]
fn a_message_that_reaches_past_a_limit_is_refused() {
    let mut decoder = LaunchDecoder::new();
    let mut takes = |numbers: &[usize], bytes: &[u8]| {
        let mut message = vec![MARK, 0];
        numbers.iter().for_each(|number| encode_to(number, &mut message));
        decoder.decode(&[&message, bytes].concat()).is_some()
    };
    assert!(!takes(&[1], &[]), "a base that never was");
    assert!(!takes(&[0, ARGUMENT_BYTES + 1], &[]) && !takes(&[0, usize::MAX], &[]));
    assert!(takes(&[0, ARGUMENT_BYTES], &[]) && takes(&[0, 2], &[]));
    assert!(takes(&[2], &[]) && !takes(&[3], &[]) && !takes(&[usize::MAX], &[]));
    assert!(!takes(&[1, FIELD_BYTES + 1, 2], &[7, 7]), "a run past the end");
    assert!(!takes(&[1, FIELD_BYTES, 2], &[7]), "a run that is cut short");
    assert!(!takes(&[1, 0, 0], &[]), "an empty run");
    assert!(takes(&[1, FIELD_BYTES, 2], &[7, 7]));
}

#[test]
fn both_ends_forget_the_same_launches() {
    let mut pair = Pair::new();
    for round in 0..3 * LAUNCH_HISTORY as u64 {
        let rare = round % 5000 == 0;
        let args = if rare { noise(0, 64) } else { noise(round, 16 + round as usize % 3 * 400) };
        let message = pair.carry(&plain(u32::from(rare), args));
        assert!(!rare || message.len() > 64, "a base outlived the history");
    }
}

/// A step of training: 40 layers each launch the same 20 kernels on tensors of their own, with 50 to
/// 4,000 bytes of arguments. One launch in four has a counter, and one a tensor that moves.
fn training_step(step: u64) -> impl Iterator<Item = Launch> {
    (0..40 * 20).map(move |index: u64| {
        let kernel = index % 20;
        let len = [50, 120, 400, 900, 4000][kernel as usize % 5];
        let mut args = noise(kernel, len);
        let tensors = (0..4).map(|it| 0x2000_8000_0000 + (index * 4 + it) * 0x12_3400);
        let moving = [0, 0, step, step * 0x76_5400][kernel as usize % 4];
        let words: Vec<_> = tensors.chain([moving]).flat_map(u64::to_le_bytes).collect();
        args[..words.len()].copy_from_slice(&words);
        plain(kernel as u32, args)
    })
}

#[test]
fn a_launch_in_a_loop_takes_a_few_bytes() {
    let mut pair = Pair::new();
    let mut mean_len = |step| {
        training_step(step).map(|launch| pair.carry(&launch).len()).sum::<usize>().div_ceil(800)
    };
    let means: Vec<_> = (0..30).map(&mut mean_len).collect();
    assert!(means[0] < 60, "each kernel's arguments travel whole only once: {means:?}");
    assert!(means[1..].iter().all(|&mean| mean <= 30), "{means:?}");
    assert!(means[1..].iter().sum::<usize>() / 29 <= 12, "{means:?}");
}
