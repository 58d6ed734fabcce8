//! What agents' counters gained in each of a row of periods, exactly.
//!
//! `increase()` extrapolates, and drops a new series' first value. But a counter that does not fall
//! is told by its least and its greatest value, which Prometheus can give cheaply. Where one does
//! fall, the period is cut into ever shorter parts, and in the end the samples themselves are read.

use std::collections::{BTreeMap, BTreeSet};

use super::{Labels, Prometheus, Series, any_of, label, number};

/// The samples of a period up to this long are read, and a longer one is cut into `PARTS`.
const RAW_SECONDS: f64 = 600.0;
const PARTS: u8 = 12;

/// Those that tell a metric's series on one target apart. A job's user and team can change.
const IDENTITY: [&str; 6] = ["__name__", "scheduler", "job_id", "uuid", "state", "phase"];

/// One agent, as Prometheus scrapes it.
pub(super) struct Target {
    /// It has several if it is scraped twice, or has been relabelled.
    pub(super) labels: Vec<Labels>,
    /// Of the earliest process that it was scraped from, in Unix seconds.
    pub(super) started_at: f64,
}

impl Target {
    pub(super) fn instances(&self) -> impl Iterator<Item = &str> {
        self.labels.iter().map(|own| label(own, "instance").unwrap_or_default())
    }

    pub(super) fn node(&self) -> &str {
        let named = self.labels.iter().find_map(|own| label(own, "node"));
        named.or(self.instances().next()).unwrap_or_default()
    }

    pub(super) fn has(&self, series: &Series) -> bool {
        let fits =
            |own: &Labels| own.iter().all(|(name, value)| series.metric.get(name) == Some(value));
        self.labels.iter().any(fits)
    }
}

/// The target's place, and the values of `IDENTITY` and of a team's own `team`.
type Key = (usize, Vec<Option<String>>);

/// By counter: its latest labels, and what it gained.
pub(super) type Gains = BTreeMap<Key, (Labels, f64)>;

pub(super) struct Counters<'a> {
    prometheus: Prometheus<'a>,
    names: &'a [&'a str],
    targets: &'a [Target],
    /// The targets whose first values may be counted, since they cannot be from before the period.
    known: BTreeSet<usize>,
    last: BTreeMap<Key, f64>,
}

/// Each with its order in time, its value and its labels.
type Points<'a> = BTreeMap<Key, Vec<(f64, f64, &'a Labels)>>;

impl<'a> Counters<'a> {
    pub(super) fn new(
        prometheus: Prometheus<'a>,
        names: &'a [&'a str],
        targets: &'a [Target],
        since: f64,
    ) -> Self {
        let known =
            (0..targets.len()).filter(|&place| targets[place].started_at >= since).collect();
        Self { prometheus, names, targets, known, last: BTreeMap::new() }
    }

    fn key(&self, series: &Series, among: &BTreeSet<usize>) -> Option<Key> {
        let place = among.iter().copied().find(|&place| self.targets[place].has(series))?;
        let team = series.label("team").filter(|_| series.label("job_id").is_none());
        let values = IDENTITY.iter().map(|name| series.label(name)).chain([team]);
        Some((place, values.map(|own| own.map(String::from)).collect()))
    }

    /// Call it for one period after another.
    pub(super) async fn gains(&mut self, start: f64, end: f64) -> anyhow::Result<Gains> {
        let (mut gains, mut periods) =
            (Gains::new(), vec![(start, end, BTreeSet::from_iter(0..self.targets.len()))]);
        while let Some((start, end, among)) = periods.pop() {
            let instances = format!(
                "instance=~{},",
                any_of(among.iter().flat_map(|&own| self.targets[own].instances()))
            );
            let range = format!("[{:.0}ms]", ((end - start) * 1e3).ceil().max(1.0));
            if end - start <= RAW_SECONDS {
                let names = format!("__name__=~{},{instances}", any_of(self.names.iter().copied()));
                let found = self
                    .prometheus
                    .ask(&(self.prometheus.series("", &names) + &range), Some(end))
                    .await?;
                self.add(self.samples(&found, &among), &mut gains);
                continue;
            }
            let terms = self.names.iter().flat_map(|name| {
                let series = self.prometheus.series(name, &instances) + &range;
                [("min_over_time", ""), ("max_over_time", ""), ("resets", " > 0")].map(|(function, filter)| {
                    // `or` compares every label but the name.
                    format!(r#"label_replace({function}({series}){filter}, "term", "{function} {name}", "", "")"#)
                })
            });
            let mut found =
                self.prometheus.ask(&Vec::from_iter(terms).join(" or "), Some(end)).await?;
            for Series { metric, .. } in &mut found {
                let name = metric.get("term").and_then(|own| Some(own.split_once(' ')?.1.into()));
                metric.insert("__name__".into(), name.unwrap_or_default());
            }
            let (points, unclear) = self.extremes(&found, &among);
            self.add(points, &mut gains);
            let at = |part: u8| start + (end - start) * f64::from(part) / f64::from(PARTS);
            let parts = (0..PARTS).rev().filter(|_| !unclear.is_empty());
            periods.extend(parts.map(|part| (at(part), at(part + 1), unclear.clone())));
        }
        Ok(gains)
    }

    fn samples<'s>(&self, found: &'s [Series], among: &BTreeSet<usize>) -> Points<'s> {
        let mut points = Points::new();
        for (key, series) in found.iter().filter_map(|own| Some((self.key(own, among)?, own))) {
            let point = |(at, text): &(f64, String)| Some((*at, number(text)?, &series.metric));
            points.entry(key).or_default().extend(series.values.iter().filter_map(point));
        }
        points
    }

    /// Also returns the targets of which these do not tell enough.
    fn extremes<'s>(
        &self,
        found: &'s [Series],
        among: &BTreeSet<usize>,
    ) -> (Points<'s>, BTreeSet<usize>) {
        let (mut points, mut unclear) = (Points::new(), BTreeSet::new());
        for (key, series) in found.iter().filter_map(|own| Some((self.key(own, among)?, own))) {
            if series.label("term").is_some_and(|own| own.starts_with("resets"))
                || !self.known.contains(&key.0)
            {
                unclear.insert(key.0);
            }
            points
                .entry(key)
                .or_default()
                .extend(series.number().map(|value| (value, value, &series.metric)));
        }
        points.retain(|key, _| !unclear.contains(&key.0));
        (points, unclear)
    }

    fn add(&mut self, points: Points, gains: &mut Gains) {
        let mut first_scrapes = BTreeMap::new();
        for (key, points) in &points {
            let first = first_scrapes.entry(key.0).or_insert(f64::MAX);
            *first = points.iter().map(|own| own.0).fold(*first, f64::min);
        }
        // A series that has gone from a target that is there starts from zero if it comes back.
        self.last.retain(|key, _| !first_scrapes.contains_key(&key.0) || points.contains_key(key));
        for (key, mut points) in points {
            points.sort_by(|a, b| a.0.total_cmp(&b.0));
            let (Some(first), Some(latest)) = (points.first(), points.last()) else { continue };
            let may_be_older = !self.known.contains(&key.0) && first.0 == first_scrapes[&key.0];
            let last =
                self.last.entry(key.clone()).or_insert(if may_be_older { first.1 } else { 0.0 });
            let is_scraped_twice = self.targets[key.0].labels.len() > 1;
            let (labels, gain) = gains.entry(key).or_default();
            labels.clone_from(latest.2);
            for &(_, value, _) in &points {
                // Of two scrapes at once, the one with the later time can have the older page.
                if is_scraped_twice && (*last / 2.0..*last).contains(&value) {
                    continue;
                }
                *gain += if value >= *last { value - *last } else { value };
                *last = value;
            }
        }
        self.known.extend(first_scrapes.into_keys());
    }
}
