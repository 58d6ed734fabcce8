//! Whether each of the node's GPUs has a price.

use gpuwarden_config::{Config, Labels};
use gpuwarden_model::allocation::Problem;
use gpuwarden_schedulers::owners::Finding;
use gpuwarden_schedulers::owners::kubernetes::labels;

pub(super) fn examine(config: &Config, models: &[String]) -> std::io::Result<Finding> {
    let labels = match config.cost.needs_labels() {
        true => gpuwarden_net::runtime()?.block_on(labels::read(config)),
        false => Ok(Labels::new()),
    };
    Ok(labels.map_or_else(Finding::Broken, |labels| {
        let mut models = models.iter().map(String::as_str);
        match models.find(|&model| config.cost.price(Some(model), None, Some(&labels)).is_none()) {
            Some(model) => Finding::Advice(Problem::new(
                format!("the {model} has no price"),
                "Add a part of its name to cost.gpu_hour",
            )),
            None => Finding::Fine("every GPU has a price".into()),
        }
    }))
}
