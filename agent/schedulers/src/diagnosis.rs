//! The result of one of `doctor`'s checks.

use gpuwarden_model::allocation::Problem;

pub enum Diagnosis {
    Fine(String),
    /// It works, but could work better.
    Advice(Problem),
    Broken(Problem),
}

impl Diagnosis {
    pub fn of(outcome: Result<String, Problem>) -> Self {
        outcome.map_or_else(Self::Broken, Self::Fine)
    }
}
