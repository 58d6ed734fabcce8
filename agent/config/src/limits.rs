//! Which values each setting may take.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use humantime::format_duration;

use super::values::{is_host_engine, is_selector};
use super::{Config, SchedulerName};

/// The keys at fault, the likeliest first, and what is wrong.
type Invalid = (&'static [&'static str], String);

fn require(holds: bool, keys: &'static [&'static str], message: &str) -> Result<(), Invalid> {
    if holds { Ok(()) } else { Err((keys, message.into())) }
}

fn within(
    value: Duration,
    range: RangeInclusive<Duration>,
    keys: &'static [&'static str],
) -> Result<(), Invalid> {
    let [value_text, low, high] = [value, *range.start(), *range.end()].map(format_duration);
    require(range.contains(&value), keys, &format!("{value_text} is not between {low} and {high}"))
}

fn ratio(value: f64, keys: &'static [&'static str]) -> Result<(), Invalid> {
    require(value > 0.0 && value < 1.0, keys, "must be a ratio between 0 and 1, as in 0.1 for 10%")
}

impl Config {
    fn validate_waste(&self) -> Result<(), Invalid> {
        let Self { server, state, findings, reaper, cost, fleet, .. } = self;
        let (second, month) = (Duration::from_secs(1), Duration::from_hours(30 * 24));
        within(findings.after, second..=month, &["findings.after"])?;
        within(findings.oom_within, second..=Duration::from_hours(1), &["findings.oom_within"])?;
        ratio(findings.low_utilization, &["findings.low_utilization"])?;
        ratio(findings.low_memory, &["findings.low_memory"])?;
        ratio(findings.waiting_share, &["findings.waiting_share"])?;
        ratio(findings.imbalance, &["findings.imbalance"])?;
        ratio(findings.full_memory, &["findings.full_memory"])?;
        within(reaper.grace, second..=month, &["reaper.grace"])?;
        within(reaper.max_idle_after, second..=month, &["reaper.max_idle_after"])?;
        require(
            reaper.max_per_hour > 0,
            &["reaper.max_per_hour"],
            "must be at least 1. To end no job, set reaper.mode = \"off\"",
        )?;
        let is_code = (1..=16).contains(&cost.currency.chars().count())
            && !cost.currency.contains(char::is_control);
        require(is_code, &["cost.currency"], "must be a short name, as in \"EUR\"")?;
        require(
            cost.gpu_hour.keys().all(|part| !part.is_empty() && part.trim() == part),
            &["cost.gpu_hour"],
            "each key must be a part of a model's name, as in \"H100\"",
        )?;
        within(fleet.stale_after, second..=Duration::from_mins(5), &["fleet.stale_after"])?;
        require(
            is_selector(&fleet.selector),
            &["fleet.selector"],
            "must be PromQL matchers without braces, as in 'cluster=\"east\"'",
        )?;
        let is_absolute =
            |path: &Option<PathBuf>| path.as_ref().is_none_or(|own| own.is_absolute());
        require(
            is_absolute(&server.job_socket),
            &["server.job_socket"],
            "must be an absolute path",
        )?;
        require(is_absolute(&fleet.ca_file), &["fleet.ca_file"], "must be an absolute path")?;
        require(
            is_absolute(&fleet.bearer_token_file),
            &["fleet.bearer_token_file"],
            "must be an absolute path",
        )?;
        require(
            is_absolute(&state.ledger_log) || state.ledger_log == Some("-".into()),
            &["state.ledger_log"],
            "must be an absolute path, or \"-\" for stdout",
        )
    }

    pub(super) fn validate(&self) -> Result<(), Invalid> {
        let Self { server, sampling, dcgm, host, state, owners, idle, health, cordon, .. } = self;
        self.validate_waste()?;
        let (ms, hours) = (Duration::from_millis, Duration::from_hours);
        within(server.header_timeout, ms(100)..=hours(1), &["server.header_timeout"])?;
        within(server.idle_timeout, ms(100)..=hours(1), &["server.idle_timeout"])?;
        within(sampling.interval, ms(10)..=ms(10_000), &["sampling.interval"])?;
        within(sampling.window, sampling.interval..=Duration::from_mins(15), &["sampling.window"])?;
        within(sampling.stale_after, ms(100)..=hours(1), &["sampling.stale_after"])?;
        within(idle.after, ms(100)..=hours(30 * 24), &["idle.after"])?;
        within(health.ecc_window, ms(1_000)..=hours(1), &["health.ecc_window"])?;
        require(
            (1..=10_000).contains(&server.max_connections),
            &["server.max_connections"],
            "must be between 1 and 10000",
        )?;
        require(
            (0.001..=1.0).contains(&sampling.driver_budget),
            &["sampling.driver_budget"],
            "must be a ratio between 0.001 and 1, as in 0.05 for 5%",
        )?;
        require(
            dcgm.host_engine.as_deref().is_none_or(is_host_engine),
            &["dcgm.host_engine"],
            "must be like \"localhost:5555\", \"[::1]:5555\" or \"/run/nvidia-dcgm.sock\"",
        )?;
        require(
            server.web_config != Some(PathBuf::new()),
            &["server.web_config"],
            "must not be empty",
        )?;
        require(
            host.driver_roots.iter().all(|root| root.is_absolute()),
            &["host.driver_roots"],
            "must be absolute paths",
        )?;
        require(!host.proc.as_os_str().is_empty(), &["host.proc"], "must not be empty")?;
        require(!host.sys.as_os_str().is_empty(), &["host.sys"], "must not be empty")?;
        require(!host.cgroup.as_os_str().is_empty(), &["host.cgroup"], "must not be empty")?;
        require(
            !host.kubelet_socket.as_os_str().is_empty(),
            &["host.kubelet_socket"],
            "must not be empty",
        )?;
        require(!owners.team_label.is_empty(), &["owners.team_label"], "must not be empty")?;
        require(
            owners.job_mapping_dir != Some(PathBuf::new()),
            &["owners.job_mapping_dir"],
            "must not be empty",
        )?;
        require(
            owners.job_mapping_dir.is_none() || owners.scheduler == SchedulerName::Auto,
            &["owners.job_mapping_dir", "owners.scheduler"],
            "the folder takes the scheduler's place, so leave owners.scheduler at \"auto\"",
        )?;
        within(sampling.history, ms(1_000)..=hours(1), &["sampling.history"])?;
        within(state.retention, hours(1)..=hours(3_650 * 24), &["state.retention"])?;
        within(health.contained_once_in, ms(0)..=hours(365 * 24), &["health.contained_once_in"])?;
        within(health.xid_warning_for, ms(1_000)..=hours(30 * 24), &["health.xid_warning_for"])?;
        within(health.stalled_after, ms(1_000)..=hours(24), &["health.stalled_after"])?;
        within(health.unreadable_after, ms(1_000)..=hours(24), &["health.unreadable_after"])?;
        within(health.fabric_grace, ms(1_000)..=hours(24), &["health.fabric_grace"])?;
        require(
            health.expected_gpus.is_none_or(|count| (1..=1_024).contains(&count)),
            &["health.expected_gpus"],
            "must be between 1 and 1024",
        )?;
        within(health.clear_after, ms(1_000)..=hours(24), &["health.clear_after"])?;
        within(
            cordon.recover_after.unwrap_or(hours(1)),
            ms(1_000)..=hours(30 * 24),
            &["cordon.recover_after"],
        )?;
        require(health.retired_pages > 0, &["health.retired_pages"], "must be at least 1")?;
        ratio(health.throttled_share, &["health.throttled_share"])?;
        ratio(health.memory_pressure, &["health.memory_pressure"])?;
        within(owners.keep_ended, ms(0)..=hours(1), &["owners.keep_ended"])?;
        within(health.leaked_after, ms(1_000)..=hours(24), &["health.leaked_after"])?;
        within(health.misuse_after, ms(1_000)..=hours(24), &["health.misuse_after"])?;
        require(state.dir != Some(PathBuf::new()), &["state.dir"], "must not be empty")?;
        require(
            idle.threshold > 0.0 && idle.threshold <= 1.0,
            &["idle.threshold"],
            "must be a ratio above 0 and at most 1, as in 0.05 for 5%",
        )?;
        require(
            health.ecc_corrected_warning > 0,
            &["health.ecc_corrected_warning"],
            "must be at least 1",
        )?;
        require(
            health.ecc_corrected_warning <= health.ecc_corrected_critical,
            &["health.ecc_corrected_critical", "health.ecc_corrected_warning"],
            "ecc_corrected_warning must not be above ecc_corrected_critical",
        )
    }
}
