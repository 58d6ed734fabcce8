//! Inactive seconds by phase. Most jobs have one phase, for which a tree would take ten times the room.

#[derive(Clone, Debug, Default)]
pub(super) struct Phases(Vec<(String, f64)>);

impl Phases {
    pub(super) fn add<'a>(&mut self, more: impl IntoIterator<Item = (&'a String, &'a f64)>) {
        for (phase, &seconds) in more {
            match self.0.binary_search_by(|own| own.0.cmp(phase)) {
                Ok(place) => self.0[place].1 += seconds,
                Err(place) => {
                    self.0.reserve_exact(1);
                    self.0.insert(place, (phase.clone(), seconds));
                }
            }
        }
    }

    /// In the order of their names.
    pub(super) fn iter(&self) -> impl Iterator<Item = (&String, &f64)> {
        self.0.iter().map(|(phase, seconds)| (phase, seconds))
    }
}

impl serde::Serialize for Phases {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_map(self.iter())
    }
}
