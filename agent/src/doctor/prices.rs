//! Whether each of the node's GPUs has a price.

use gpuwarden_config::{Config, NodeLabels};
use gpuwarden_model::allocation::Problem;
use gpuwarden_schedulers::Diagnosis;
use gpuwarden_schedulers::labels;

pub(super) fn examine(config: &Config, models: &[String]) -> std::io::Result<Diagnosis> {
    let labels = match config.cost.needs_labels() {
        true => gpuwarden_net::runtime()?.block_on(labels::read(config)),
        false => Ok(NodeLabels::new()),
    };
    Ok(labels.map_or_else(Diagnosis::Broken, |labels| {
        let mut models = models.iter().map(String::as_str);
        match models.find(|&model| config.cost.price(Some(model), None, Some(&labels)).is_none()) {
            Some(model) => Diagnosis::Advice(Problem::new(
                format!("the {model} has no price"),
                "Add a part of its name to cost.gpu_hour",
            )),
            None => Diagnosis::Fine("every GPU has a price".into()),
        }
    }))
}
