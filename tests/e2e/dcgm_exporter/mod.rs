//! The agent in dcgm-exporter's place.

mod flags;
mod labels;
mod launch;
mod lists;
