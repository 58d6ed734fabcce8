//! The series of incidents, and of what is done about them and about idle jobs.

use super::Metric;
use crate::export::PublishedSnapshot;

pub(super) const METRICS: &[Metric<PublishedSnapshot>] = &[
    Metric {
        name: "gpuwarden_node_cordoned",
        labels: &[],
        help: "1 while the node is out of service on our account.",
        read: |page, emit| emit(&[], Some(page.snapshot.cordon.is_cordoned().into())),
    },
    Metric {
        name: "gpuwarden_cordon_blocked",
        labels: &[],
        help: "1 while cordon.max_nodes keeps the node in service.",
        read: |page, emit| emit(&[], Some(page.snapshot.cordon.is_blocked().into())),
    },
    Metric {
        name: "gpuwarden_incident_info",
        labels: &["node", "id", "uuid", "kind", "xid", "advice"],
        help: "1 while an incident is open, with the cause that opened it.",
        read: |page, emit| {
            let Some(incident) = page.snapshot.cordon.open_incident() else { return };
            let cause = incident.causes.first();
            let xid =
                cause.and_then(|own| own.xid).map(|code| code.to_string()).unwrap_or_default();
            let [uuid, kind, advice] = cause.map_or([""; 3], |own| {
                [own.uuid.as_deref().unwrap_or_default(), &own.kind, &own.advice]
            });
            emit(
                &[&page.about.node, &incident.id.to_string(), uuid, kind, &xid, advice],
                Some(1.0),
            );
        },
    },
    Metric {
        name: "gpuwarden_actions_total",
        labels: &["action", "mode", "outcome"],
        help: "The rows of gpuwarden actions since the agent started.",
        read: |page, emit| {
            let all = page.snapshot.cordon.actions.iter().chain(&page.snapshot.reaper.actions);
            all.for_each(|(labels, &count)| emit(labels, Some(count as f64)));
        },
    },
    Metric {
        name: "gpuwarden_reaper_info",
        labels: &["mode"],
        help: "1, with reaper.mode.",
        read: |page, emit| emit(&[page.snapshot.reaper.mode.as_str()], Some(1.0)),
    },
    Metric {
        name: "gpuwarden_reaper_recovered_seconds_total",
        labels: &[],
        help: "An estimate of the GPU-seconds that ended jobs would have gone on holding.",
        read: |page, emit| emit(&[], Some(page.snapshot.reaper.recovered_seconds)),
    },
];
