//! Whether a GPU, a MIG instance or a job is doing work.

use serde::{Deserialize, Serialize};

use crate::format::span;

#[derive(Serialize, Deserialize)]
pub struct IdleStatus {
    pub idle: Option<bool>,
    pub inactive_seconds: Option<f64>,
}

impl IdleStatus {
    /// The state as the tables show it, such as `active` or `idle 5m`.
    pub fn description(&self) -> String {
        match self.idle.zip(self.inactive_seconds) {
            None => "unknown".into(),
            Some((true, seconds)) => format!("idle {}", span(seconds)),
            Some((false, seconds)) if seconds > 0.0 => format!("inactive {}", span(seconds)),
            Some((false, _)) => "active".into(),
        }
    }
}
