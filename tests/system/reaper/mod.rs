//! The reaper, enforced, in a real Slurm and on a real kubelet.

mod kubernetes;
mod records;
mod slurm;
