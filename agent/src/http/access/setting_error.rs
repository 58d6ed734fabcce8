//! The error for a setting of the web config that cannot be used.

#[derive(Debug, thiserror::Error)]
#[error("{key}: {problem}")]
pub(super) struct WebSettingError {
    pub(super) key: &'static str,
    problem: String,
}

impl WebSettingError {
    pub(super) fn new(key: &'static str, problem: impl Into<String>) -> Self {
        Self { key, problem: problem.into() }
    }
}
