//! The audit's statistics, files and reports.

mod reports;
mod sessions;
mod statistics;
mod store;
mod synthetic;
