//! What the reader skipped or assumed on its way through a trace.

/// Something that was skipped or assumed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TraceWarning {
    /// Where it first happened.
    pub line: u64,
    /// How often it happened.
    pub count: u64,
    /// What it was.
    pub message: String,
}

/// Holds each message once. Messages never quote a cell, so the list stays short.
#[derive(Default)]
pub(super) struct TraceWarnings(Vec<TraceWarning>);

impl TraceWarnings {
    pub(super) fn add(&mut self, line: u64, message: &str) {
        match self.0.iter_mut().find(|warning| warning.message == message) {
            Some(warning) => warning.count += 1,
            None => self.0.push(TraceWarning { line, count: 1, message: message.into() }),
        }
    }

    pub(super) fn as_slice(&self) -> &[TraceWarning] {
        &self.0
    }
}
