//! The series about the agent itself.

use super::Metric;
use crate::engine::{Cost, Driver};
use crate::export::Page;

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

fn costs(page: &Page) -> [(&str, Cost); 2] {
    [(page.about.source, page.snapshot.counters.driver), ("procfs", page.snapshot.counters.owners)]
}

pub(super) const METRICS: &[Metric<Page>] = &[
    Metric {
        name: "gpuwarden_build_info",
        labels: &["version", "source"],
        help: "Always 1.",
        read: |page, emit| emit(&[env!("CARGO_PKG_VERSION"), page.about.source], Some(1.0)),
    },
    Metric {
        name: "gpuwarden_driver_up",
        labels: &[],
        help: "1 while the driver is loaded.",
        read: |page, emit| {
            emit(&[], Some(matches!(page.snapshot.driver, Driver::Up { .. }).into()))
        },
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
