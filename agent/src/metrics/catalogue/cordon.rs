//! The series of incidents, and of what is done about them and about idle jobs.

use super::metric::Metric;
use crate::published::PublishedSnapshot;

pub(super) const METRICS: &[Metric<PublishedSnapshot>] = &[
    Metric {
        name: "gpuwarden_node_cordoned",
        labels: &[],
        help: "1 if gpuwarden has taken the node out of service, by a cordon in Kubernetes or a drain in Slurm.",
        read: |published, emit| emit(&[], Some(published.snapshot.cordon.is_cordoned().into())),
    },
    Metric {
        name: "gpuwarden_cordon_blocked",
        labels: &[],
        help: "1 if gpuwarden would take the node out of service, but the cordon.max_nodes setting allows no more nodes to be out.",
        read: |published, emit| emit(&[], Some(published.snapshot.cordon.is_blocked().into())),
    },
    Metric {
        name: "gpuwarden_incident_info",
        labels: &["node", "id", "uuid", "kind", "xid", "advice"],
        help: "1 while the node has an open incident, which is the record of a critical fault. The labels describe the fault that opened it.",
        read: |published, emit| {
            let Some(incident) = published.snapshot.cordon.open_incident() else { return };
            let cause = incident.causes.first();
            let uuid = cause.and_then(|cause| cause.uuid.as_deref()).unwrap_or_default();
            let kind = cause.map_or("", |cause| &cause.kind);
            let xid =
                cause.and_then(|cause| cause.xid).map(|code| code.to_string()).unwrap_or_default();
            let advice = cause.map_or("", |cause| &cause.advice);
            let id = incident.id.to_string();
            emit(&[&published.build_info.node, &id, uuid, kind, &xid, advice], Some(1.0));
        },
    },
    Metric {
        name: "gpuwarden_actions_total",
        labels: &["action", "mode", "outcome"],
        help: "Actions, such as cordons and warnings to idle jobs, that gpuwarden has taken or recorded in a dry run since it started. Run gpuwarden actions to list them.",
        read: |published, emit| {
            let snapshot = &published.snapshot;
            for (labels, count) in
                snapshot.cordon.actions.iter().chain(snapshot.reaper.actions.iter())
            {
                emit(&[labels.action, labels.mode, labels.outcome], Some(count as f64));
            }
        },
    },
    Metric {
        name: "gpuwarden_reaper_info",
        labels: &["mode"],
        help: "Always 1. The mode label is the reaper.mode setting, which says whether gpuwarden warns and ends idle jobs.",
        read: |published, emit| emit(&[published.snapshot.reaper.mode.as_str()], Some(1.0)),
    },
];
