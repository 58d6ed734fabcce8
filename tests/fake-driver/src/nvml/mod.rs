//! NVML's entry points.

mod call;
mod events;
mod fields;
mod gpm;
mod handle;
mod health;
mod identity;
mod inventory;
mod mig;
mod output;
mod processes;
mod readings;
