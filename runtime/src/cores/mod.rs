//! Keeps cores for the *clock*: the threads that send and receive packets. Nothing whose work depends
//! on the program runs there, so the program's load cannot make a packet late.
//!
//! Each end of a padded session holds a [`Reservation`], which puts the other parts together:
//!
//! | part | job |
//! | --- | --- |
//! | `demand` | Says how much CPU the clock needs, from the parameters alone. |
//! | `machine` | Chooses its CPUs, and those that are left for everything else. |
//! | `shares` | Makes that choice known to the machine's other sessions. |
//! | `evict` | Moves every other thread of this process and its descendants off those CPUs. |
//! | `pin` | Keeps one of the clock's threads on them, and raises its priority. |

mod cpu_set;
mod demand;
mod evict;
mod machine;
#[expect(unsafe_code, reason = "no safe crate in use has the scheduler's attributes")]
mod pin;
mod reservation;
mod shares;

pub(crate) use self::demand::clock_load;
pub use self::evict::become_carrier;
pub use self::machine::allowed_cores;
pub(crate) use self::machine::clock_cpus;
pub(crate) use self::pin::{Pin, Placement, Role};
pub use self::reservation::{
    Included, Reservation, Shortfall, add_carrier, exclude_child, include, include_parent,
    usable_cpus,
};
