//! A parsed page of metrics.

use std::collections::BTreeMap;

#[derive(Clone, Debug)]
pub struct Series {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub value: f64,
}

pub struct Scrape {
    pub text: String,
    pub series: Vec<Series>,
}

/// Parses `name` or `name{label="value",...}`, and returns what follows.
fn parse_selector(text: &str) -> (&str, BTreeMap<String, String>, &str) {
    let (name, rest) = text.split_at(text.find(['{', ' ']).unwrap_or(text.len()));
    let mut labels = BTreeMap::new();
    let Some(mut rest) = rest.strip_prefix('{') else { return (name, labels, rest) };
    while !rest.starts_with('}') {
        let (label, quoted) = rest.split_once('=').expect(text);
        let mut strings = serde_json::Deserializer::from_str(quoted).into_iter::<String>();
        labels.insert(label.to_owned(), strings.next().expect(text).expect(text));
        rest = quoted[strings.byte_offset()..].trim_start_matches(',');
    }
    (name, labels, &rest[1..])
}

impl Scrape {
    pub fn parse(text: &str) -> Self {
        let series = text.lines().filter(|line| !line.starts_with('#')).map(|line| {
            let (name, labels, value) = parse_selector(line);
            Series { name: name.into(), labels, value: value.trim().parse().expect(line) }
        });
        Self { series: series.collect(), text: text.into() }
    }

    /// The series that match a selector such as `gpu_up{gpu="0"}`. The name may be left out.
    pub fn all(&self, selector: &str) -> Vec<&Series> {
        let (name, labels, _) = parse_selector(selector);
        let matches = |series: &&Series| {
            (name.is_empty() || series.name == name)
                && labels.iter().all(|(label, value)| series.labels.get(label) == Some(value))
        };
        self.series.iter().filter(matches).collect()
    }

    /// The values of the series that match, in the page's order.
    pub fn values(&self, selector: &str) -> Vec<f64> {
        self.all(selector).iter().map(|series| series.value).collect()
    }

    /// The value of the one series that matches, if there is one.
    #[track_caller]
    pub fn get(&self, selector: &str) -> Option<f64> {
        let found = self.all(selector);
        assert!(found.len() <= 1, "{selector} matches {found:#?}");
        found.first().map(|series| series.value)
    }

    /// Fails unless each selector has that value, or no series for `None`.
    #[track_caller]
    pub fn assert(&self, expected: &[(&str, Option<f64>)]) {
        for &(selector, value) in expected {
            assert_eq!(self.get(selector), value, "{selector}");
        }
    }
}
