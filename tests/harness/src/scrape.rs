//! Parses a page of metrics, and finds series in it.

use std::collections::BTreeMap;

/// One line of a page of metrics.
#[derive(Clone, Debug)]
pub struct Series {
    /// The metric name.
    pub name: String,
    /// The labels, with their values unescaped.
    pub labels: BTreeMap<String, String>,
    /// The sample value.
    pub value: f64,
}

/// A page of metrics.
pub struct Scrape {
    /// The page as it was served.
    pub text: String,
    /// Every series, in the page's order.
    pub series: Vec<Series>,
}

/// A metric name with labels, written as `name` or `name{label="value",...}`.
struct Selector<'a> {
    name: &'a str,
    labels: BTreeMap<String, String>,
}

impl<'a> Selector<'a> {
    /// Parses the selector at the start of `text`, and also returns the text that follows it.
    fn parse(text: &'a str) -> (Self, &'a str) {
        let name_end = text.find(['{', ' ']).unwrap_or(text.len());
        let (name, after_name) = text.split_at(name_end);
        let mut selector = Self { name, labels: BTreeMap::new() };
        let Some(mut rest) = after_name.strip_prefix('{') else {
            return (selector, after_name);
        };

        while !rest.starts_with('}') {
            let (label, quoted) = rest.split_once('=').expect(text);
            // Every escape that a label value can hold means the same in JSON.
            let mut strings = serde_json::Deserializer::from_str(quoted).into_iter::<String>();
            let value = strings.next().expect(text).expect(text);
            selector.labels.insert(label.to_owned(), value);
            rest = quoted[strings.byte_offset()..].trim_start_matches(',');
        }
        (selector, &rest[1..])
    }

    fn matches(&self, series: &Series) -> bool {
        let name_matches = self.name.is_empty() || series.name == self.name;
        name_matches
            && self.labels.iter().all(|(label, value)| series.labels.get(label) == Some(value))
    }
}

fn parse_series(line: &str) -> Series {
    let (Selector { name, labels }, value) = Selector::parse(line);
    Series { name: name.into(), labels, value: value.trim().parse().expect(line) }
}

impl Scrape {
    /// Parses Prometheus text or OpenMetrics, and fails on a line that is neither.
    pub fn parse(text: &str) -> Self {
        let series = text.lines().filter(|line| !line.starts_with('#')).map(parse_series).collect();
        Self { text: text.into(), series }
    }

    /// The series that match a selector such as `gpu_up{gpu="0"}`. The name may be left out.
    pub fn all(&self, selector: &str) -> Vec<&Series> {
        let (selector, _) = Selector::parse(selector);
        self.series.iter().filter(|series| selector.matches(series)).collect()
    }

    /// The values of the series that match, in the page's order.
    pub fn values(&self, selector: &str) -> Vec<f64> {
        self.all(selector).iter().map(|series| series.value).collect()
    }

    /// The value of the series that matches, or `None` if none does. Fails if several match.
    #[track_caller]
    pub fn get(&self, selector: &str) -> Option<f64> {
        let found = self.all(selector);
        assert!(found.len() <= 1, "{selector} matches {found:#?}");
        found.first().map(|series| series.value)
    }

    /// Fails unless each selector has its value. `None` means that no series may match.
    #[track_caller]
    pub fn assert(&self, expected: &[(&str, Option<f64>)]) {
        for &(selector, value) in expected {
            assert_eq!(self.get(selector), value, "{selector}");
        }
    }
}
