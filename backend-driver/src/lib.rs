//! What the back ends on real drivers share.
