//! The real binary among the real programs that it works with. Run these with `tests/system/run`.

mod cgroups;
mod network;
mod prometheus;

const BINARY: &str = env!("CARGO_BIN_EXE_gpuwarden");
