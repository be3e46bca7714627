//! Runs a GPU program on a remote GPU through an encrypted, fixed-rate stream.
