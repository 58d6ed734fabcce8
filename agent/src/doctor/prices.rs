//! Checks that each of the node's GPUs has a price.

use gpuwarden_config::{Config, NodeLabels};
use gpuwarden_schedulers::labels;

use super::check::Check;

const SUBJECT: &str = "cost";

pub(super) fn check(config: &Config, models: &[String]) -> std::io::Result<Check> {
    let mut node_labels = NodeLabels::new();
    if config.cost.needs_labels() {
        match gpuwarden_net::runtime()?.block_on(labels::read(config)) {
            Ok(labels) => node_labels = labels,
            Err(problem) => return Ok(Check::new(SUBJECT, problem.found).with_fix(problem.fix)),
        }
    }

    for model in models {
        if config.cost.price(Some(model.as_str()), None, Some(&node_labels)).is_none() {
            let check = Check::new(SUBJECT, format!("the {model} has no price"));
            return Ok(
                check.with_note("Add a price to cost.gpu_hour, under a part of the model's name")
            );
        }
    }
    Ok(Check::new(SUBJECT, "every GPU has a price"))
}
