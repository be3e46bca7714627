//! The checks that every [`Device`] must pass.
//!
//! They hold the simulator and each real back end to one meaning of the trait, so that a test on
//! the simulator says something about a GPU. A check opens a device of its own, and panics if that
//! breaks the contract. Its inputs come from a seed.
//!
//! A back end's tests run each of [`CHECKS`], and give one that
//! [needs its own process](Check::needs_own_process) that.
//!
//! To add a check, write a function in the file for its subject, and list it in [`CHECKS`]. Start
//! with `harness.rs`, which has the device and what the checks do with it. [`Probe`] is a small
//! module of kernels that they launch in place of a program's.

#![forbid(unsafe_code)]

mod changes;
mod cipher;
mod copies;
mod direct;
mod faults;
mod harness;
mod isolation;
mod modules;
mod probe;
mod queues;
mod reductions;
mod size;

use evenbeat_core::device::{Device, DeviceError, Setup};

use self::harness::Harness;
pub use self::probe::Probe;
pub use self::size::Size;

/// One part of the contract.
pub struct Check {
    /// What it checks.
    pub name: &'static str,
    /// Whether it faults or never ends, which on a real driver spoils the GPU for the process.
    pub needs_own_process: bool,
    subject: &'static str,
    run: fn(&mut Harness<'_>),
}

macro_rules! checks {
    ($($own_process:literal: [$($module:ident::$name:ident,)*],)*) => {
        &[$($(Check {
            name: stringify!($name),
            needs_own_process: $own_process,
            subject: stringify!($module),
            run: $module::$name,
        },)*)*]
    };
}

/// Every check.
pub const CHECKS: &[Check] = checks! {
    false: [
        queues::info_matches_the_setup,
        queues::memory_starts_as_zeros,
        queues::dma_moves_exactly_its_bytes,
        queues::a_queue_runs_in_order,
        queues::progress_stamps_rise,
        queues::no_queue_waits_for_another,
        queues::a_full_queue_does_not_block,
        isolation::the_pipeline_gets_past_a_kernel_that_fills_the_other_units,
        direct::dma_takes_rows_at_an_offset,
        direct::a_wait_holds_a_queue_until_the_fence_as_it_was,
        direct::timed_fences_give_the_time_between_them,
        direct::copies_and_fills_write_the_same_bytes,
        direct::copies_and_fences_get_past_a_kernel_that_fills_the_gpu,
        modules::kernels_are_described,
        modules::launches_get_their_shape_and_arguments,
        modules::a_block_may_have_all_the_shared_memory,
        modules::each_module_has_its_own_variables,
        modules::a_module_that_is_loaded_again_starts_afresh,
        modules::cooperative_blocks_meet,
        modules::bad_images_are_refused,
        copies::fill_writes_its_region,
        copies::copy_writes_its_region,
        copies::copy_in_writes_its_range,
        copies::copy_out_pads_and_tags,
        copies::long_rows_are_copied_whole,
        changes::patches_write_only_their_bytes_and_shadows,
        changes::a_patch_over_a_change_is_a_conflict,
        changes::scans_list_each_change_once,
        changes::digests_show_which_tiles_have_changed,
        changes::a_snapshot_brings_listed_words_up_to_date,
        changes::pages_move_out_and_back,
        reductions::reductions_match_their_definition,
        cipher::seal_matches_aes_gcm,
        cipher::open_matches_aes_gcm,
        cipher::open_counts_forgeries,
        cipher::a_cell_keeps_nothing_of_an_old_key,
        cipher::changing_plaintext_seals_to_a_valid_record,
        cipher::the_longest_record_matches_aes_gcm,
        cipher::the_self_test_passes_and_cleans_up,
    ],
    true: [
        faults::a_bad_address_faults,
        faults::a_trap_faults,
        faults::copy_in_traps_on_an_older_tag,
        faults::copy_in_traps_on_a_newer_tag,
        faults::seal_traps_on_an_older_tag,
        queues::closing_does_not_wait_for_an_endless_kernel,
    ],
};

impl Check {
    /// Whether it makes the GPU fault.
    pub fn faults(&self) -> bool {
        self.subject == "faults"
    }

    /// Whether it tests that the reserved units are the pipeline's alone.
    pub fn is_of_isolation(&self) -> bool {
        self.subject == "isolation"
    }

    /// Runs it on a device from `open`. The same seed gives the same inputs.
    pub fn run<D: Device + 'static>(
        &self,
        open: impl Fn(&Setup) -> Result<D, DeviceError>,
        size: Size,
        seed: u64,
    ) {
        self.run_boxed(|setup| Ok(Box::new(open(setup)?)), size, seed);
    }

    /// The same, for a back end that has several types of device.
    pub fn run_boxed(
        &self,
        open: impl Fn(&Setup) -> Result<Box<dyn Device>, DeviceError>,
        size: Size,
        seed: u64,
    ) {
        println!("{} with seed {seed}", self.name);
        let open = |setup: &Setup| open(setup).expect("opening");
        (self.run)(&mut Harness::new(&open, size, seed));
    }
}
