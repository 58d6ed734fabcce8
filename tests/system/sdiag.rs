//! The requests that Slurm's controller has served, as `sdiag` counts them.

use std::collections::BTreeMap;

use crate::lab::Lab;

/// The request for every node. That for one node has `_SINGLE` after this.
pub const NODE_TABLE: &str = "REQUEST_NODE_INFO";

/// One figure of each kind of request, by its name. `sdiag` has lines such as
/// `REQUEST_PING ( 1008) count:2 ave_time:40 total_time:80`, with times in microseconds.
pub fn figure_by_request(lab: &Lab, key: &str) -> BTreeMap<String, u64> {
    let parse = |line: &str| {
        let name = line.split_whitespace().next().filter(|name| name.starts_with("REQUEST_"))?;
        let figure = line.split_once(key)?.1.split_whitespace().next()?.parse().ok()?;
        Some((name.to_owned(), figure))
    };
    lab.sh("sdiag").lines().filter_map(parse).collect()
}

pub fn request_count(lab: &Lab, name: &str) -> u64 {
    figure_by_request(lab, "count:").get(name).copied().unwrap_or(0)
}
