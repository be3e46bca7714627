//! A program's side of a session, shared by the drop-in libraries and the Rust API.
