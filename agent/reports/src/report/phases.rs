//! Inactive seconds by the phase that a job had marked.

/// A list sorted by name. Most jobs have one phase, for which a tree would take ten times the memory.
#[derive(Clone, Debug, Default)]
pub(super) struct InactiveByPhase(Vec<(String, f64)>);

impl InactiveByPhase {
    pub(super) fn add(&mut self, phase: &str, seconds: f64) {
        match self.0.binary_search_by(|(name, _)| name.as_str().cmp(phase)) {
            Ok(index) => {
                let (_, sum) = &mut self.0[index];
                *sum += seconds;
            }
            Err(index) => {
                self.0.reserve_exact(1);
                self.0.insert(index, (phase.to_owned(), seconds));
            }
        }
    }

    /// In the order of their names.
    pub(super) fn iter(&self) -> impl Iterator<Item = (&str, f64)> {
        self.0.iter().map(|(phase, seconds)| (phase.as_str(), *seconds))
    }
}

impl serde::Serialize for InactiveByPhase {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}
