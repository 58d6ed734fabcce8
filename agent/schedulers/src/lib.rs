//! Learns from the schedulers who holds each GPU, and acts on nodes and jobs through them.

pub mod actions;
pub mod owners;
