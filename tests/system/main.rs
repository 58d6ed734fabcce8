//! The real binary among the real programs that it works with. Run these with `tests/system/run`.

mod cgroups;
mod cordon;
mod disk;
mod drain;
mod enforcing;
mod kubernetes;
mod lab;
mod network;
mod prometheus;
mod relay;
mod slurm;

const BINARY: &str = env!("CARGO_BIN_EXE_gpuwarden");
