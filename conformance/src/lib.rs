//! The checks that every Device must pass.
