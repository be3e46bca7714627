//! Checks of the built code that need no GPU.

mod built;
mod secrets;
