//! Reads GPUs through DCGM, which no Rust crate wraps.

mod api;
mod board;
mod cache;
mod connection;
mod driver;
mod fields;
mod watch;

pub use driver::DcgmConnector;
