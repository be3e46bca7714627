//! Fuzz targets for each parser of evenbeat.
//!
//! Each target is a module with two functions. `check` hands an input to the shipped code, panics
//! if that breaks a rule, and says whether the input was accepted. `seeds` makes inputs that are.

mod program;
mod script;
mod session;

/// One fuzz target.
pub struct Target {
    /// Its name for `cargo fuzz`.
    pub name: &'static str,
    /// Tries an input, and says whether it was accepted.
    pub check: fn(&[u8]) -> bool,
    /// Makes inputs from the project's own files.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub mod addresses;
pub mod code_objects;
pub mod commands;
pub mod cuda_images;
pub mod evidence;
pub mod instructions;
pub mod key_files;
pub mod packets;
pub mod reports;
pub mod requests;
pub mod schedules;
pub mod stores;

macro_rules! targets {
    ($($name:ident)*) => {
        &[$(Target { name: stringify!($name), check: $name::check, seeds: $name::seeds }),*]
    };
}

/// Every target.
pub const TARGETS: &[Target] = targets! {
    addresses code_objects commands cuda_images evidence instructions key_files packets reports
    requests schedules stores
};

#[cfg(test)]
mod tests {
    use super::*;

    /// Seeds that a change of format had left behind would fuzz nothing but the first check.
    #[test]
    fn every_seed_is_accepted_and_noise_is_not() {
        for Target { name, check, seeds } in TARGETS {
            let seeds = seeds();
            for (index, seed) in seeds.iter().enumerate() {
                assert!(check(seed), "{name}, seed {index}");
            }
            assert!(!seeds.is_empty() && !check(&[0xff; 200]), "{name}");
        }
    }
}
