//! Reads AMD code objects and offload bundles.
