//! Writes the metric reference from the catalogue, and holds the rows to the naming rules.

use super::*;

const PREAMBLE: &str = "\
# Metrics

<!-- Generated from agent/src/export/catalogue: UPDATE_DOCS=1 cargo test reference -->

Values are in base units. A reading that is unsupported, denied, stale or lost is left out; it is
never shown as zero or as its last value. The driver's counters restart when the driver does, and
the agent's own never fall within a run.

Windows span `sampling.window`. They slide and a scrape does not reset them, so every Prometheus
sees the same values. Their min, mean and max are exact, and percentiles are within 1%.
";

fn section<Subject>(title: &str, intro: &str, metrics: &[Metric<Subject>]) -> String {
    let row = |metric: &Metric<Subject>| {
        let kind = if metric.is_counter() { "counter" } else { "gauge" };
        let labels: Vec<_> = metric.labels.iter().map(|label| format!("`{label}`")).collect();
        format!("| `{}` | {kind} | {} | {} |\n", metric.name, labels.join(", "), metric.help)
    };
    let rows: String = metrics.iter().map(row).collect();
    format!(
        "\n## {title}\n\n{intro}| Metric | Type | Labels | Meaning |\n|---|---|---|---|\n{rows}"
    )
}

#[test]
fn the_reference_page_matches_the_catalogue() {
    let page = PREAMBLE.to_owned()
        + &section("GPUs", "Each series also has `gpu` (NVML's index) and `uuid`.\n\n", GPU)
        + &section(
            "Faults, repairs and links",
            "Each series also has `gpu` and `uuid`. See [Faults](faults.md).\n\n",
            HARDWARE,
        )
        + &section("Other devices", "These come from the kernel log alone.\n\n", DEVICES)
        + &section(
            "MIG instances",
            "Each series also has `gpu`, `uuid` and `mig_instance` (NVML's GPU instance id).\n\n",
            MIG,
        )
        + &section("Jobs", "Each series also has [`scheduler` and `job_id`](jobs.md).\n\n", JOB)
        + &section(
            "GPUs' time",
            "Each series also has `gpu` and `uuid`. See [Accounting](accounting.md).\n\n",
            GPU_TIME,
        )
        + &section(
            "Jobs' totals",
            "Each series also has `scheduler`, `job_id`, `user` and `team`, and stays for `owners.keep_ended` after the job.\n\n",
            BILL,
        )
        + &section("Teams", "Each series also has `team`, and outlives the team's jobs.\n\n", TEAM)
        + &section(
            "Incidents and actions",
            "See [Cordon](../guides/cordon.md) and [Reaper](../guides/reaper.md).\n\n",
            CORDON,
        )
        + &section("The agent", "", AGENT);
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/reference/metrics.md");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path, &page).unwrap();
    }
    let current = std::fs::read_to_string(path).unwrap() == page;
    assert!(
        current,
        "docs/reference/metrics.md is out of date: run UPDATE_DOCS=1 cargo test reference"
    );
}

#[test]
fn no_label_is_one_that_prometheus_would_rename() {
    let own = [GPU, GPU_TIME, HARDWARE, MIG]
        .into_iter()
        .flatten()
        .map(|row| row.labels)
        .chain(JOB.iter().map(|row| row.labels));
    for label in
        own.chain(AGENT.iter().chain(DEVICES).chain(CORDON).map(|row| row.labels)).flatten()
    {
        assert!(!["job", "instance", "pod", "namespace"].contains(label), "{label}");
    }
}
