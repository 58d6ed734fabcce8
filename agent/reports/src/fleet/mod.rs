//! Asks Prometheus, or whatever has its API, about the other nodes.

mod counters;
mod elsewhere;
mod ledger;
mod present;
mod rows;
mod runs;

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::time::Duration;

use anyhow::{Context, ensure};
use gpuwarden_config::{FleetSettings, HttpUrl};
use gpuwarden_io::input::{Budget, MAP_NODE_BYTES, footprint};
use gpuwarden_net::json_list::{self, Layout};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

pub use self::elsewhere::{examine, inactive_by_node};

/// Prometheus's own limit on a query.
const PATIENCE: Duration = Duration::from_mins(2);

/// A range query has all of a series' samples in one item.
const ANSWER: Layout = Layout {
    path: &["data", "result"],
    summary_key: "warnings",
    max_item_bytes: 16 << 20,
    max_bytes: 64 << 20,
};

/// Of one answer, in a command. The agent itself keeps far less.
const MAX_KEPT_BYTES: usize = 512 << 20;

type Labels = BTreeMap<String, String>;

#[derive(Clone, Copy)]
pub struct Prometheus<'a> {
    pub address: &'a HttpUrl,
    pub settings: &'a FleetSettings,
}

#[derive(Deserialize)]
struct Series {
    metric: Labels,
    /// An instant vector has the first, and a range the second.
    value: Option<(f64, String)>,
    #[serde(default)]
    values: Vec<(f64, String)>,
}

fn number(text: &str) -> Option<f64> {
    text.parse().ok().filter(|own: &f64| own.is_finite())
}

/// A label of the target's pushes ours aside.
fn label<'a>(labels: &'a Labels, name: &str) -> Option<&'a str> {
    labels.get(&format!("exported_{name}")).or(labels.get(name)).map(String::as_str)
}

impl Series {
    fn number(&self) -> Option<f64> {
        number(&self.value.as_ref()?.1)
    }

    fn label(&self, name: &str) -> Option<&str> {
        label(&self.metric, name)
    }

    /// About how much memory it takes.
    fn footprint(&self) -> usize {
        let labels = self.metric.iter().flat_map(|(name, value)| [name, value]);
        let values = self.values.iter().map(|(_, value)| value);
        let texts: usize = labels.chain(values).map(|text| footprint(text)).sum();
        size_of::<Self>() + MAP_NODE_BYTES + texts
    }

    /// Our PodMonitor attaches it.
    fn node(&self) -> &str {
        self.label("node").or(self.label("instance")).unwrap_or_default()
    }
}

/// As a string of PromQL.
fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// A quoted pattern that matches just these.
fn any_of<'a>(texts: impl IntoIterator<Item = &'a str>) -> String {
    quoted(&Vec::from_iter(texts.into_iter().map(regex_lite::escape)).join("|"))
}

impl Prometheus<'_> {
    /// Each of the `matchers` ends with a comma.
    fn series(&self, name: &str, matchers: &str) -> String {
        format!("{name}{{{matchers}{}}}", self.settings.selector)
    }

    /// At that Unix time, or else now.
    async fn ask(&self, query: &str, at: Option<f64>) -> anyhow::Result<Vec<Series>> {
        let mut budget = Budget::new("the memory for its series", MAX_KEPT_BYTES);
        let keep = move |all: &mut Vec<Series>, series: Series| {
            budget.spend(series.footprint())?;
            all.push(series);
            Ok(())
        };
        self.fold(query, at, ANSWER, keep).await
    }

    /// Gives each series to `keep` as it arrives.
    async fn fold<Kept: Default + Send + 'static>(
        &self,
        query: &str,
        at: Option<f64>,
        layout: Layout,
        keep: impl FnMut(&mut Kept, Series) -> io::Result<()> + Send + 'static,
    ) -> anyhow::Result<Kept> {
        let time = at.map(|at| format!("&time={at:.3}")).unwrap_or_default();
        let form = format!("query={}{time}", utf8_percent_encode(query, NON_ALPHANUMERIC));
        let asking = async {
            let body =
                crate::remote::open(self.address, self.settings, "/api/v1/query", Some(form))
                    .await?;
            let (kept, warnings): (Kept, Vec<String>) =
                match json_list::read(body, layout, Kept::default(), keep).await {
                    Err(error) if error.kind() == ErrorKind::InvalidData => {
                        return Err(error).context("its answer is not Prometheus's");
                    }
                    read => read?,
                };
            // That is how Thanos tells of a store that did not answer.
            ensure!(warnings.is_empty(), "its answer may be partial: {:?}", warnings.join("; "));
            Ok(kept)
        };
        let outcome = tokio::time::timeout(PATIENCE, asking).await.context("it does not answer");
        outcome.flatten().context("cannot ask Prometheus")
    }
}
