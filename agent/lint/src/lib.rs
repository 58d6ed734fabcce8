//! Checks a job before it is submitted. A script or a manifest is read into requests, and each rule
//! then judges a request and its earlier runs.

mod commands;
mod input;
mod manifest;
mod options;
mod request;
mod rules;
mod sbatch;
#[cfg(test)]
mod tests;

pub use self::input::read_requests;
pub use self::request::{JobRequest, LintContext, LintError};
pub use self::rules::{Remark, RemarkKind, check};
