//! Which GPUs each pod holds, and how much of each. Every way of giving them out has one adapter.

mod alibaba;
mod device_plugin;
mod dra;
mod hami;
mod holding;
mod kai;
mod volcano;

use gpuwarden_config::OwnersSettings;
use gpuwarden_model::allocation::Problem;

pub(super) use self::device_plugin::needs_offer;
pub(super) use self::holding::{Evidence, Holding};
pub(super) use self::kai::{Reservations, is_reservation, may_be_reservation};
use super::pod::PodReading;

pub(super) fn pod_reading(owners: &OwnersSettings) -> PodReading {
    let OwnersSettings { team_label, user_label, .. } = owners.clone();
    PodReading {
        team_label,
        user_label,
        is_sharing_label: kai::is_group_label,
        is_sharing_annotation,
    }
}

/// Whether an adapter reads the annotation with this key.
fn is_sharing_annotation(key: &str) -> bool {
    let of_adapters = [&alibaba::KEYS[..], &hami::KEYS, &kai::KEYS, &volcano::KEYS];
    of_adapters.iter().any(|keys| keys.contains(&key))
}

/// Notes what one of KAI's reservation pods has from the device plugin.
pub(super) fn add_reservation(reservations: &mut Reservations, evidence: &Evidence) {
    reservations.add(evidence.pod, device_plugin::read(evidence));
}

pub(super) fn read(evidence: &Evidence, reservations: &Reservations) -> Holding {
    let mut holding = device_plugin::read(evidence);
    holding.merge(dra::read(evidence));
    holding.merge(reservations.shares_of(evidence.pod));

    // A pod's maker can write any annotation, so one counts only for a pod that has been given GPUs
    // which the kubelet cannot name.
    let has_unnamed_gpus = device_plugin::has_opaque_ids(evidence)
        || (!evidence.pod.gpu_resources.is_empty() && holding.is_empty());
    if has_unnamed_gpus {
        holding.merge(recorded(evidence).unwrap_or_else(|| unreadable(evidence)));
    }
    holding
}

/// Only the annotation of the plugin that has served the pod is read, since no other is overwritten.
fn recorded(evidence: &Evidence) -> Option<Holding> {
    let has_resource = |name| evidence.pod.gpu_resources.contains(name);
    if has_resource(volcano::RESOURCE) {
        volcano::read(evidence)
    } else if has_resource(alibaba::RESOURCE) {
        alibaba::read(evidence)
    } else if hami::has_served(evidence) {
        hami::read(evidence)
    } else {
        None
    }
}

fn unreadable(evidence: &Evidence) -> Holding {
    let resources: Vec<&str> = evidence.pod.gpu_resources.iter().map(String::as_str).collect();
    let what = if resources.is_empty() { "GPUs".into() } else { resources.join(" and ") };
    let problem = Problem::new(
        format!("a pod has {what} from a plugin that does not say which GPU that is"),
        "Until it ends, GPUs without a known holder are unknown. The manual lists the plugins that the agent can read",
    );
    // Some plugins record their choice only as the first container starts.
    let problem = evidence.pod.has_started.then_some(problem);
    Holding { may_hold_more: true, problem, ..Holding::default() }
}

#[cfg(test)]
mod tests;
