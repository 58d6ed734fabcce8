//! The series that account for GPUs' time, and charge it to jobs and teams.

use gpuwarden_engine::{GpuSnapshot, JobTotals, TeamSnapshot};

use super::Metric;

pub(super) const GPU: &[Metric<GpuSnapshot>] = &[
    Metric {
        name: "gpu_allocated",
        labels: &[],
        help: "1 while a job holds the GPU or an instance of it. Absent while the scheduler cannot tell.",
        read: |gpu, emit| emit(&[], gpu.allocated.map(f64::from)),
    },
    Metric {
        name: "gpu_state_seconds_total",
        labels: &["state"],
        help: "Time spent active, inactive, unallocated, unhealthy and unknown. They add up to the time since the GPU was found.",
        read: |gpu, emit| {
            gpu.time
                .iter()
                .flat_map(|time| time.states())
                .for_each(|(state, seconds)| emit(&[state], Some(seconds)))
        },
    },
    Metric {
        name: "gpu_idle_seconds_total",
        labels: &[],
        help: "The waste: time held and inactive in stretches of at least idle.after. Each is added whole when it gets that long.",
        read: |gpu, emit| emit(&[], gpu.time.map(|time| time.idle)),
    },
    Metric {
        name: "gpu_hourly_price",
        labels: &["currency"],
        help: "The price of an hour of it, before the factor of a job's QOS. Absent with no price.",
        read: |gpu, emit| {
            gpu.price.iter().for_each(|(price, currency)| emit(&[currency], Some(*price)))
        },
    },
];

/// The counters that jobs and teams both have, and then any more rows.
macro_rules! spend {
    ($prefix:literal $(, $more:expr)*) => {&[
        Metric {
            name: concat!($prefix, "_seconds_total"),
            labels: &["state"],
            help: "GPU-seconds held while active, inactive and unknown, weighted by share.",
            read: |own, emit| own.usage.states().into_iter().for_each(|(state, seconds)| emit(&[state], Some(seconds))),
        },
        Metric {
            name: concat!($prefix, "_idle_seconds_total"),
            labels: &[],
            help: "The inactive GPU-seconds that lay in stretches of at least idle.after, on each GPU by itself.",
            read: |own, emit| emit(&[], Some(own.usage.idle)),
        },
        Metric {
            name: concat!($prefix, "_busy_seconds_total"),
            labels: &[],
            help: "Its share of its GPUs' utilization, integrated over time.",
            read: |own, emit| emit(&[], own.usage.busy),
        },
        Metric {
            name: concat!($prefix, "_energy_joules_total"),
            labels: &[],
            help: "Its share of its GPUs' energy. On a shared GPU that is an estimate.",
            read: |own, emit| emit(&[], own.usage.joules),
        },
        $($more,)*
    ]};
}

pub(super) const JOB: &[Metric<JobTotals>] = spend!(
    "gpu_job",
    Metric {
        name: "gpu_job_xid_errors_total",
        labels: &["xid"],
        help: "Xids of the application class that came from its processes, or from a GPU that it had alone.",
        read: |bill, emit| bill
            .xids
            .iter()
            .for_each(|(code, &count)| emit(&[&code.to_string()], Some(count as f64))),
    },
    Metric {
        name: "gpu_job_phase_inactive_seconds_total",
        labels: &["phase"],
        help: "The inactive GPU-seconds of its startup, and of each phase that it has marked.",
        read: |bill, emit| bill
            .inactive_by_phase
            .iter()
            .for_each(|(phase, &seconds)| emit(&[phase], Some(seconds))),
    },
    Metric {
        name: "gpu_job_cost_total",
        labels: &[],
        help: "The price of the time that it has held, in cost.currency. Absent with no price.",
        read: |bill, emit| emit(&[], bill.usage.cost.into_iter().sum()),
    },
    Metric {
        name: "gpu_job_likely_oom",
        labels: &[],
        help: "1, present only once it has that finding. A job that ends so is gone before gpu_job_finding could be scraped.",
        read: |bill, emit| emit(&[], bill.is_likely_oom.then_some(1.0)),
    },
    Metric {
        name: "gpu_job_near_oom_total",
        labels: &[],
        help: "Times that a GPU with a process of its own filled up to findings.full_memory.",
        read: |bill, emit| emit(&[], Some(bill.near_oom_events.into())),
    }
);

pub(super) const TEAM: &[Metric<TeamSnapshot>] = spend!(
    "gpu_team",
    Metric {
        name: "gpu_team_memory_used_bytes",
        labels: &[],
        help: "GPU memory held by the team's jobs.",
        read: |team, emit| emit(&[], team.memory_bytes.map(|bytes| bytes as f64)),
    },
    Metric {
        name: "gpu_team_cost_total",
        labels: &["state", "currency"],
        help: "The price of gpu_team_seconds_total. Absent with no price.",
        read: |team, emit| {
            for ((state, _), cost) in team.usage.states().into_iter().zip(team.usage.cost) {
                emit(&[state, &team.currency], cost);
            }
        },
    },
    Metric {
        name: "gpu_team_idle_cost_total",
        labels: &["currency"],
        help: "The price of gpu_team_idle_seconds_total.",
        read: |team, emit| emit(&[&team.currency], team.usage.idle_cost),
    }
);
