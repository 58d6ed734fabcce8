//! The requests that Slurm's controller has served, as `sdiag` counts them.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::lab::Lab;

/// The request for every node. That for one node has `_SINGLE` after this.
pub const NODE_TABLE: &str = "REQUEST_NODE_INFO";

pub struct Served {
    pub count: u64,
    pub time: Duration,
}

/// From a line such as `REQUEST_PING ( 1008) count:2 ave_time:40 total_time:80`.
fn parse(line: &str) -> Option<(String, Served)> {
    let name = line.split_whitespace().next().filter(|name| name.starts_with("REQUEST_"))?;
    let number = |key| line.split_once(key)?.1.split_whitespace().next()?.parse().ok();
    let time = Duration::from_micros(number("total_time:")?);
    Some((name.into(), Served { count: number("count:")?, time }))
}

/// By the request's name.
pub fn requests(lab: &Lab) -> BTreeMap<String, Served> {
    lab.sh("sdiag").lines().filter_map(parse).collect()
}

pub fn request_count(lab: &Lab, name: &str) -> u64 {
    requests(lab).get(name).map_or(0, |served| served.count)
}
