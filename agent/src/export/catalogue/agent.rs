//! The series about the agent itself.

use gpuwarden_engine::{DriverState, SourceCost};
use gpuwarden_model::ledger::Backlog;

use super::Metric;
use crate::export::PublishedSnapshot;

macro_rules! process {
    ($name:literal, $field:ident, $help:literal) => {
        Metric {
            name: $name,
            labels: &[],
            help: $help,
            read: |page, emit| emit(&[], page.process().and_then(|process| process.$field.into())),
        }
    };
}

/// The libraries in use, each with its place in the snapshot's arrays.
fn libraries(page: &PublishedSnapshot) -> impl Iterator<Item = (&str, usize)> {
    let names = [Some(page.about.source), page.about.supplement];
    names.into_iter().flatten().map(|name| name.as_str()).zip(0..)
}

fn costs(page: &PublishedSnapshot) -> impl Iterator<Item = (&str, SourceCost)> {
    let counters = page.snapshot.counters;
    libraries(page)
        .map(move |(name, role)| (name, counters.drivers[role]))
        .chain([("procfs", counters.owners)])
}

fn backlog(page: &PublishedSnapshot) -> Option<Backlog> {
    page.snapshot.sources.workers.backlog
}

fn is_up(driver: &DriverState) -> Option<f64> {
    Some(matches!(driver, DriverState::Up { .. }).into())
}

pub(super) const METRICS: &[Metric<PublishedSnapshot>] = &[
    Metric {
        name: "gpuwarden_build_info",
        labels: &["version", "source"],
        help: "Always 1.",
        read: |page, emit| {
            emit(&[env!("CARGO_PKG_VERSION"), page.about.source.as_str()], Some(1.0))
        },
    },
    Metric {
        name: "gpuwarden_run_info",
        labels: &["run_id"],
        help: "1. The id is new at each start, and tells an agent that is scraped twice from two agents.",
        read: |page, emit| emit(&[&page.about.run_id], Some(1.0)),
    },
    Metric {
        name: "gpuwarden_driver_up",
        labels: &[],
        help: "1 while the driver is loaded. It is 0 during a pause.",
        read: |page, emit| emit(&[], is_up(page.snapshot.sources.main())),
    },
    Metric {
        name: "gpuwarden_paused",
        labels: &[],
        help: "1 from gpuwarden pause until the pause ends.",
        read: |page, emit| {
            emit(&[], Some((*page.snapshot.sources.main() == DriverState::Paused).into()))
        },
    },
    Metric {
        name: "gpuwarden_stuck_call_seconds",
        labels: &["call", "gpu"],
        help: "The age of each library call that has not returned within sampling.stale_after.",
        read: |page, emit| {
            let calls = &page.snapshot.sources.stuck_calls;
            for (place, own) in calls.iter().enumerate() {
                // Two threads can be stuck alike, and the older comes first.
                if calls[..place].iter().all(|other| (other.call, other.gpu) != (own.call, own.gpu))
                {
                    let gpu = own.gpu.map(|index| index.to_string()).unwrap_or_default();
                    emit(&[own.call, &gpu], Some(own.duration.as_secs_f64()));
                }
            }
        },
    },
    Metric {
        name: "gpuwarden_source_up",
        labels: &["source"],
        help: "1 while that input or output works, and 0 while it fails or is blocked: a library, the kernel_log, the source of allocations, the store, the ledger_log, the log on stderr, procfs, sysfs or the database of users. Only those in use are listed.",
        read: |page, emit| {
            let sources = &page.snapshot.sources;
            libraries(page).for_each(|(name, role)| emit(&[name], is_up(&sources.drivers[role])));
            emit(&["kernel_log"], sources.kernel_log.as_ref().map(|state| state.is_ok().into()));
            for (name, state) in &sources.workers.states {
                emit(&[name], Some(state.is_ok().into()));
            }
            if let Some((source, problem)) = &sources.scheduler {
                emit(&[source.as_str()], Some(problem.is_none().into()));
            }
        },
    },
    Metric {
        name: "gpuwarden_store_backlog_rows",
        labels: &[],
        help: "Finished ledger rows, incidents and actions that wait in memory for the database.",
        read: |page, emit| emit(&[], backlog(page).map(|rows| rows.unsaved_rows as f64)),
    },
    Metric {
        name: "gpuwarden_store_dropped_rows_total",
        labels: &[],
        help: "Rows that were lost because too many waited for the database.",
        read: |page, emit| emit(&[], backlog(page).map(|rows| rows.dropped_rows as f64)),
    },
    Metric {
        name: "gpuwarden_ledger_log_backlog_rows",
        labels: &[],
        help: "Rows that are in the database and wait for state.ledger_log.",
        read: |page, emit| {
            emit(&[], backlog(page).and_then(|rows| rows.unlogged_rows).map(|rows| rows as f64))
        },
    },
    Metric {
        name: "gpuwarden_log_lines_dropped_total",
        labels: &[],
        help: "Lines of the agent's log that were dropped because stderr was blocked.",
        read: |page, emit| emit(&[], Some(page.snapshot.sources.workers.dropped_log_lines as f64)),
    },
    Metric {
        name: "gpuwarden_samples_total",
        labels: &[],
        help: "Samples taken, over all GPUs.",
        read: |page, emit| emit(&[], Some(page.snapshot.counters.samples as f64)),
    },
    Metric {
        name: "gpuwarden_samples_dropped_total",
        labels: &[],
        help: "Samples lost because a ring was full.",
        read: |page, emit| emit(&[], Some(page.snapshot.counters.samples_dropped as f64)),
    },
    Metric {
        name: "gpuwarden_readings_discarded_total",
        labels: &[],
        help: "Values that could not be true. The log names each signal once.",
        read: |page, emit| emit(&[], Some(page.snapshot.counters.discarded as f64)),
    },
    Metric {
        name: "gpuwarden_source_seconds_total",
        labels: &["source"],
        help: "Wall time spent reading each source, over all threads.",
        read: |page, emit| {
            for (source, cost) in costs(page) {
                emit(&[source], Some(cost.time.as_secs_f64()));
            }
        },
    },
    Metric {
        name: "gpuwarden_source_errors_total",
        labels: &["source"],
        help: "Readings that failed, were denied or were out of range. Unsupported ones do not count.",
        read: |page, emit| {
            for (source, cost) in costs(page) {
                emit(&[source], Some(cost.errors as f64));
            }
        },
    },
    process!("process_cpu_seconds_total", cpu_seconds, "The agent's user and system CPU time."),
    process!("process_resident_memory_bytes", resident_bytes, "The agent's resident memory."),
    process!(
        "process_virtual_memory_bytes",
        virtual_bytes,
        "The agent's virtual memory, most of it only reserved."
    ),
    process!(
        "process_start_time_seconds",
        start_time_seconds,
        "When the agent started, in Unix time."
    ),
    process!("process_threads", threads, "The agent's threads."),
    process!("process_open_fds", open_fds, "The agent's open file descriptors."),
    process!("process_max_fds", max_fds, "The limit on the agent's file descriptors."),
];
