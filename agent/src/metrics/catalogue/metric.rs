//! The type of a row of the catalogue.

const BASE_UNITS: [&str; 7] = ["seconds", "bytes", "ratio", "watts", "joules", "celsius", "hertz"];

/// Takes one series: the values of the metric's labels, and its value. An unknown value is left out.
pub(crate) type Emit<'a> = &'a mut dyn FnMut(&[&str], Option<f64>);

/// A metric that each `Subject`, such as a GPU or a job, can have.
pub(crate) struct Metric<Subject> {
    pub(crate) name: &'static str,
    /// The labels that it has in addition to those that identify the subject.
    pub(crate) labels: &'static [&'static str],
    /// Grafana shows this text alone, so it must not rely on another metric's.
    pub(crate) help: &'static str,
    pub(crate) read: fn(&Subject, Emit),
}

impl<Subject> Metric<Subject> {
    pub(crate) fn is_counter(&self) -> bool {
        self.name.ends_with("_total")
    }

    pub(crate) fn has_series(&self, subject: &Subject) -> bool {
        let mut has_series = false;
        (self.read)(subject, &mut |_, value| has_series |= value.is_some());
        has_series
    }

    /// The name without its unit and `_total`, and the unit.
    pub(crate) fn stem_and_unit(&self) -> (&'static str, Option<&'static str>) {
        let family = self.name.strip_suffix("_total").unwrap_or(self.name);
        match family.rsplit_once('_') {
            Some((stem, unit)) if BASE_UNITS.contains(&unit) => (stem, Some(unit)),
            _ => (family, None),
        }
    }
}

/// A row that shows the latest reading of one signal, or of one for each value of a label.
macro_rules! latest {
    ($name:literal, $signal:ident, $help:literal) => {
        Metric { name: $name, labels: &[], help: $help, read: |gpu, emit| emit(&[], gpu.readings.value($signal)) }
    };
    ($name:literal, $label:literal: [$($value:literal => $signal:ident),*], $help:literal) => {
        Metric {
            name: $name,
            labels: &[$label],
            help: $help,
            read: |gpu, emit| { $(emit(&[$value], gpu.readings.value($signal));)* },
        }
    };
}

pub(super) use latest;
