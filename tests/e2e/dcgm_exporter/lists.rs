//! What each row of a list of dcgm-exporter's counters yields.

use std::collections::BTreeSet;

use gpuwarden_harness::{
    Agent, FakeDriverState, FakeNode, GpuModel, MIB, PROMETHEUS_HEADERS, Scrape, get,
};

use super::launch::{exporter, serve, write_list};
use crate::readings::busy;
use crate::{assert_contains, gpuwarden, real_data, start, stderr_of};

fn busy_h100() -> FakeNode {
    let node = busy(FakeNode::new(1));
    node.gpus[0].pcie_tx_bytes.rise(100 * MIB);
    node.gpus[0].pcie_rx_bytes.rise(300 * MIB);
    node.gpus[0].nvlink_tx_bytes.rise(1_800_000_000);
    node.gpus[0].nvlink_rx_bytes.rise(3_600_000_000);
    node
}

/// Waits until the series is within 2% of the expected rate.
#[track_caller]
fn wait_for_rate(agent: &Agent, name: &str, expected: f64) {
    agent.scrape_until(name, |scrape| {
        scrape.get(name).is_some_and(|rate| (rate / expected - 1.0).abs() < 0.02)
    });
}

/// A field of DCGM's, and its value on the busy H100.
#[derive(Clone, Copy)]
struct Field {
    name: &'static str,
    value: f64,
}

const fn field(name: &'static str, value: f64) -> Field {
    Field { name, value }
}

/// The default list without its rates, in the legacy names and units.
const LEGACY_DEFAULTS: [Field; 22] = [
    field("DCGM_FI_DEV_SM_CLOCK", 1_755.0),
    field("DCGM_FI_DEV_MEM_CLOCK", 2_619.0),
    field("DCGM_FI_DEV_MEMORY_TEMP", 72.0),
    field("DCGM_FI_DEV_GPU_TEMP", 64.0),
    field("DCGM_FI_DEV_POWER_USAGE", 642.25),
    field("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", 5e9),
    field("DCGM_FI_DEV_PCIE_REPLAY_COUNTER", 9.0),
    field("DCGM_FI_DEV_GPU_UTIL", 87.0),
    field("DCGM_FI_DEV_MEM_COPY_UTIL", 41.0),
    field("DCGM_FI_DEV_ENC_UTIL", 12.0),
    field("DCGM_FI_DEV_DEC_UTIL", 13.0),
    field("DCGM_FI_DEV_XID_ERRORS", 0.0),
    field("DCGM_FI_DEV_FB_FREE", 11_079.0),
    field("DCGM_FI_DEV_FB_USED", 70_000.0),
    field("DCGM_FI_DEV_FB_RESERVED", 480.0),
    field("DCGM_FI_DEV_VGPU_LICENSE_STATUS", 0.0),
    field("DCGM_FI_DEV_UNCORRECTABLE_REMAPPED_ROWS", 6.0),
    field("DCGM_FI_DEV_CORRECTABLE_REMAPPED_ROWS", 5.0),
    field("DCGM_FI_DEV_ROW_REMAP_FAILURE", 0.0),
    field("DCGM_FI_PROF_GR_ENGINE_ACTIVE", 0.88),
    field("DCGM_FI_PROF_PIPE_TENSOR_ACTIVE", 0.5),
    field("DCGM_FI_PROF_DRAM_ACTIVE", 0.4),
];

/// The same fields in the current names and units.
const CURRENT_DEFAULTS: [Field; 22] = [
    field("DCGM_FI_DEV_SM_CLOCK_HERTZ", 1_755e6),
    field("DCGM_FI_DEV_MEMORY_CLOCK_HERTZ", 2_619e6),
    field("DCGM_FI_DEV_MEMORY_TEMP_CELSIUS", 72.0),
    field("DCGM_FI_DEV_GPU_TEMP_CELSIUS", 64.0),
    field("DCGM_FI_DEV_BOARD_POWER_WATTS", 642.25),
    field("DCGM_FI_DEV_GPU_ENERGY_JOULES_TOTAL", 5e6),
    field("DCGM_FI_DEV_PCIE_REPLAY_TOTAL", 9.0),
    field("DCGM_FI_DEV_GPU_UTIL_RATIO", 0.87),
    field("DCGM_FI_DEV_MEMORY_UTIL_RATIO", 0.41),
    field("DCGM_FI_DEV_ENC_UTIL_RATIO", 0.12),
    field("DCGM_FI_DEV_DEC_UTIL_RATIO", 0.13),
    field("DCGM_FI_DEV_XID_ERROR", 0.0),
    field("DCGM_FI_DEV_FB_FREE_BYTES", 11_079.0 * MIB as f64),
    field("DCGM_FI_DEV_FB_USED_BYTES", 70_000.0 * MIB as f64),
    field("DCGM_FI_DEV_FB_RESERVED_BYTES", 480.0 * MIB as f64),
    field("DCGM_FI_DEV_VGPU_LICENSE_STATUS", 0.0),
    field("DCGM_FI_DEV_ROW_REMAP_UNCORRECTABLE_TOTAL", 6.0),
    field("DCGM_FI_DEV_ROW_REMAP_CORRECTABLE_TOTAL", 5.0),
    field("DCGM_FI_DEV_ROW_REMAP_FAILED", 0.0),
    field("DCGM_FI_PROF_GR_ENGINE_UTIL_RATIO", 0.88),
    field("DCGM_FI_PROF_TENSOR_UTIL_RATIO", 0.5),
    field("DCGM_FI_PROF_DRAM_UTIL_RATIO", 0.4),
];

/// Fields that NVML can give and that are not in the default list.
const FURTHER_FIELDS: [Field; 27] = [
    field("DCGM_FI_DEV_POWER_VIOLATION", 7_015_500e6),
    field("DCGM_FI_DEV_THERMAL_VIOLATION", 75e6),
    field("DCGM_FI_DEV_SYNC_BOOST_VIOLATION", 4e9),
    field("DCGM_FI_DEV_BOARD_LIMIT_VIOLATION", 77e6),
    field("DCGM_FI_DEV_LOW_UTIL_VIOLATION", 78e6),
    field("DCGM_FI_DEV_RELIABILITY_VIOLATION", 79e6),
    field("DCGM_FI_DEV_GPU_THERMAL_THROTTLE_SECONDS_TOTAL", 0.075),
    field("DCGM_FI_DEV_ECC_SBE_VOL_TOTAL", 3.0),
    field("DCGM_FI_DEV_ECC_DBE_VOL_TOTAL", 1.0),
    field("DCGM_FI_DEV_ECC_SBE_AGG_TOTAL", 40.0),
    field("DCGM_FI_DEV_ECC_DBE_AGG_TOTAL", 2.0),
    field("DCGM_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL", 21.0),
    field("DCGM_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL", 23.0),
    field("DCGM_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL", 24.0),
    field("DCGM_FI_DEV_FB_TOTAL", 81_559.0),
    field("DCGM_FI_DEV_BAR1_USED", 1.0),
    field("DCGM_FI_DEV_BAR1_FREE", 131_071.0),
    field("DCGM_FI_DEV_POWER_MGMT_LIMIT", 700.0),
    field("DCGM_FI_DEV_APP_SM_CLOCK", 1_965.0),
    field("DCGM_FI_DEV_APP_MEM_CLOCK", 2_600.0),
    field("DCGM_FI_DEV_MAX_SM_CLOCK", 1_980.0),
    field("DCGM_FI_DEV_MAX_VIDEO_CLOCK", 1_545.0),
    field("DCGM_FI_DEV_SHUTDOWN_TEMP", 92.0),
    field("DCGM_FI_DEV_SLOWDOWN_TEMP", 89.0),
    field("DCGM_FI_DEV_MEM_MAX_OP_TEMP", 95.0),
    field("DCGM_FI_DEV_GPU_MAX_OP_TEMP", 87.0),
    field("DCGM_FI_DEV_GPU_TEMP_LIMIT", 23.0),
];

fn names(fields: &[Field]) -> Vec<&'static str> {
    fields.iter().map(|field| field.name).collect()
}

#[track_caller]
fn wait_for_fields(agent: &Agent, fields: &[Field]) {
    for field in fields {
        agent.wait_for(field.name, field.value);
    }
}

fn assert_serves_default_list(agent: &Agent) {
    wait_for_fields(agent, &LEGACY_DEFAULTS);
    wait_for_rate(agent, "DCGM_FI_PROF_PCIE_TX_BYTES", (100 * MIB) as f64);
    wait_for_rate(agent, "DCGM_FI_PROF_PCIE_RX_BYTES", (300 * MIB) as f64);
    wait_for_rate(agent, "DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL", 5_400.0 / 1.024);

    let scrape = agent.scrape();
    assert_eq!(scrape.series.len(), 25);
    assert_eq!(scrape.all(r#"{DCGM_FI_DRIVER_VERSION="580.105.08"}"#).len(), 25);
    assert_contains(&scrape.text, "# TYPE DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION counter\n");
    assert!(!agent.stderr().contains("skipped"), "{}", agent.stderr());
}

#[test]
fn the_default_list_yields_every_series_of_an_h100_and_leaves_dcgm_alone() {
    let node = busy_h100();
    node.install_dcgm(4);
    assert_serves_default_list(&Agent::spawn(&mut exporter(&node, "")));
    assert_eq!(node.dcgm.embedded_engines.get(), 0);
}

#[test]
#[ignore = "needs ../shared/data"]
fn real_data_its_default_list_yields_every_series_of_an_h100_with_no_dcgm() {
    let node = busy_h100();
    let list = real_data("dcgm-exporter/default-counters.csv");
    assert_serves_default_list(&Agent::spawn(exporter(&node, "-f").arg(list)));
}

#[test]
#[ignore = "needs ../shared/data"]
fn real_data_every_row_of_its_three_lists_is_served_even_those_commented_out() {
    // Only a T4 retires pages, and only an A100 counts data CRC errors.
    let node = busy(FakeNode::with_profiles(&[GpuModel::H100, GpuModel::T4, GpuModel::A100]));
    // The first is not supported, and none of these GPUs has an InfoROM for power.
    let never_served = ["DCGM_EXP_GPU_HEALTH_STATUS", "DCGM_FI_DEV_POWER_INFOROM_VER"];
    let row_pattern = r"(?im)^#?\s*(?<row>(?<name>dcgm_\w+)\s*,\s*(?<type>\w+)\s*,.*)$";
    let row_pattern = regex_lite::Regex::new(row_pattern).unwrap();

    for list in ["default-counters", "dcp-metrics-included", "1.x-compatibility-metrics"] {
        let path = real_data(&format!("dcgm-exporter/{list}.csv"));
        let text = std::fs::read_to_string(path).unwrap();
        let rows: Vec<_> = row_pattern.captures_iter(&text).collect();
        assert!(rows.len() > 30, "{list}");

        let uncommented = row_pattern.replace_all(&text, "$row");
        node.write("list.csv", &uncommented);
        let agent = Agent::spawn(&mut exporter(&node, "-f list.csv"));

        let mut checked = BTreeSet::new();
        for row in &rows {
            let name = &row["name"];
            // The PCIe rows are there twice, and the first counts.
            if never_served.contains(&name) || checked.contains(name) {
                continue;
            }
            checked.insert(name);

            let expected = match &row["type"] {
                "label" => format!(",{name}=\""),
                metric_type => format!("# TYPE {name} {metric_type}\n"),
            };
            agent.scrape_until(&expected, |scrape| scrape.text.contains(&expected));
        }
    }
}

#[test]
fn legacy_and_current_names_keep_their_units_in_one_list() {
    let fields = [LEGACY_DEFAULTS, CURRENT_DEFAULTS].concat();
    let node = busy_h100();
    let agent = serve(&node, &names(&fields), "");
    wait_for_fields(&agent, &fields);
}

#[test]
fn further_fields_come_from_nvml_each_in_dcgms_unit() {
    let link_rate = "DCGM_FI_DEV_NVLINK_BANDWIDTH_L0";
    let mut rows = names(&FURTHER_FIELDS);
    rows.extend([link_rate, "DCGM_FI_DEV_BRAND, label", "DCGM_FI_DEV_ECC_INFOROM_VER, label"]);
    // An H100 has neither of these.
    rows.extend(["DCGM_FI_DEV_FAN_SPEED", "DCGM_FI_DEV_POWER_INFOROM_VER, label"]);

    let node = busy_h100();
    let agent = serve(&node, &rows, "-c 1000");
    wait_for_fields(&agent, &FURTHER_FIELDS);
    wait_for_rate(&agent, link_rate, 300.0 / 1.024);

    let scrape = agent.scrape();
    let labelled = scrape.all(r#"{DCGM_FI_DEV_BRAND="NVIDIA",DCGM_FI_DEV_ECC_INFOROM_VER="7.16"}"#);
    assert_eq!(labelled.len(), FURTHER_FIELDS.len() + 1);
    assert!(!scrape.text.contains("FAN_SPEED"));
    assert!(!scrape.text.contains("POWER_INFOROM"));
}

#[test]
fn a_field_that_only_dcgm_has_is_named_once_and_comes_when_dcgm_does() {
    let mode = "DCGM_FI_DEV_VIRTUAL_MODE";
    let node = FakeNode::new(1);
    node.gpus[0].virtualization_mode.set(1);
    let agent = serve(&node, &["DCGM_FI_DEV_GPU_TEMP", mode, "DCGM_FI_DEV_CPU_UTIL_TOTAL"], "");
    agent.wait_for_log(&format!("{mode} is skipped"));
    agent.wait_for_log("list.csv:3: DCGM_FI_DEV_CPU_UTIL_TOTAL is skipped");
    agent.wait_for("DCGM_FI_DEV_GPU_TEMP", 29.0).assert(&[(mode, None)]);

    node.install_dcgm(4);
    agent.wait_for(mode, 1.0);
    assert_eq!(agent.stderr().matches("is skipped").count(), 2);
}

#[test]
fn before_hopper_the_profiling_rows_come_through_dcgm() {
    let node = busy(FakeNode::with_profiles(&[GpuModel::A100]));
    node.install_dcgm(4);
    let agent = Agent::spawn(&mut exporter(&node, ""));
    agent.wait_for("DCGM_FI_PROF_PIPE_TENSOR_ACTIVE", 0.5);
}

#[test]
fn xids_are_counted_in_their_window_and_for_ever() {
    let last = "DCGM_FI_DEV_XID_ERRORS";
    let count = "DCGM_EXP_XID_ERRORS_COUNT";
    let total = "DCGM_EXP_XID_ERRORS_TOTAL";
    let count_names_an_xid = |scrape: &Scrape| scrape.all(count)[0].labels.contains_key("xid");
    let node = FakeNode::new(1);
    let agent = serve(&node, &[last, count, total], "-x 5000");
    let scrape = agent.wait_for(&format!(r#"{count}{{window_size_in_ms="5000"}}"#), 0.0);
    assert!(!count_names_an_xid(&scrape));

    node.log(&FakeDriverState::xid_line(0, 48, "An uncorrectable double bit error (DBE)"));
    agent.wait_for(&format!(r#"{count}{{xid="48"}}"#), 1.0);
    agent.wait_for(&format!(r#"{last}{{err_code="48"}}"#), 48.0);

    // The Xid leaves the window, and stays in the other two series.
    let scrape = agent.wait_for(count, 0.0);
    assert!(!count_names_an_xid(&scrape));
    scrape.assert(&[(&format!(r#"{total}{{xid="48"}}"#), Some(1.0)), (last, Some(48.0))]);
}

#[test]
fn clock_events_are_counted_by_sample_and_by_onset() {
    const POWER_CAP: u64 = 0x04;
    const SOFTWARE_THERMAL: u64 = 0x20;
    let node = FakeNode::new(1);
    node.gpus[0].throttle_mask.set(POWER_CAP | SOFTWARE_THERMAL);
    let rows = ["DCGM_EXP_CLOCK_EVENTS_COUNT", "DCGM_EXP_CLOCK_EVENTS_TOTAL"];
    let agent = serve(&node, &rows, "-c 1000");

    let samples = r#"DCGM_EXP_CLOCK_EVENTS_COUNT{clock_event="sw_thermal"}"#;
    let onsets = r#"DCGM_EXP_CLOCK_EVENTS_TOTAL{clock_event="sw_thermal"}"#;
    let scrape = agent.scrape_until("three samples", |scrape| scrape.get(samples) >= Some(3.0));
    assert_eq!(scrape.get(onsets), Some(1.0));

    let events: BTreeSet<_> =
        scrape.series.iter().map(|series| series.labels["clock_event"].as_str()).collect();
    assert_eq!(events, BTreeSet::from(["power_cap", "sw_thermal"]));
}

#[test]
fn a_list_that_changes_is_read_again_unless_it_is_bad() {
    let node = FakeNode::new(1);
    let agent = serve(&node, &["DCGM_FI_DEV_GPU_TEMP"], "");

    write_list(&node, &["DCGM_FI_DEV_MAX_SM_CLOCK"]);
    agent.wait_for("DCGM_FI_DEV_MAX_SM_CLOCK", 1_980.0).assert(&[("DCGM_FI_DEV_GPU_TEMP", None)]);

    write_list(&node, &["DCGM_FI_DEV_GPU_TEMP", "DCGM_FI_DEV_FB_USED, gague"]);
    agent.wait_for_log("keeping the old list of counters: list.csv:2");
    assert_eq!(agent.scrape().values(""), [1_980.0]);
}

#[test]
fn a_bad_list_is_refused_at_the_start_and_named_by_its_line() {
    let node = FakeNode::new(1);
    write_list(&node, &["DCGM_FI_DEV_GPU_TEMP", "DCGM_FI_DEV_FB_USED, gague"]);
    let error = stderr_of(&mut exporter(&node, "-f list.csv"), 2);
    assert_contains(&error, "list.csv:2: the type gague");
}

#[test]
fn a_missing_list_is_refused_by_its_name() {
    let node = FakeNode::new(1);
    assert_contains(&stderr_of(&mut exporter(&node, "-f gone.csv"), 2), "gone.csv");
}

#[test]
fn the_ordinary_agent_serves_the_default_list_beside_its_metrics() {
    let node = busy_h100();
    let agent = start(&node, "dcgm_exporter.names = 'current'\nhost.node_name = 'n1'");
    for Field { name, value } in CURRENT_DEFAULTS {
        agent.wait_for(&format!(r#"{name}{{hostname="n1"}}"#), value);
    }
    agent.wait_for("DCGM_FI_DEV_FB_CAPACITY_BYTES", (81_559 * MIB) as f64);
    agent.wait_for("gpu_utilization_ratio", 0.87);

    // The page is in the text format even for a client that prefers OpenMetrics.
    let accept_header = &PROMETHEUS_HEADERS[..1];
    let reply = get(agent.address, "/metrics", accept_header).unwrap();
    assert_contains(reply.headers["content-type"].to_str().unwrap(), "version=0.0.4");
}

#[test]
fn the_ordinary_agent_takes_a_list_and_a_host_label_from_its_settings() {
    let node = busy_h100();
    write_list(&node, &["DCGM_FI_DEV_GPU_TEMP"]);
    let settings = "dcgm_exporter.counters = 'list.csv'\ndcgm_exporter.hostname_label = 'hostname'";
    let agent = start(&node, settings);

    let scrape = agent.wait_for("DCGM_FI_DEV_GPU_TEMP", 64.0);
    assert!(scrape.all("DCGM_FI_DEV_GPU_TEMP")[0].labels.contains_key("hostname"));
}

#[test]
fn config_check_names_a_bad_row_of_the_list() {
    let node = FakeNode::new(1);
    write_list(&node, &["TEMP"]);
    let config = node.configure("dcgm_exporter.counters = 'list.csv'");
    let error = stderr_of(gpuwarden(["config", "check"]).arg(config), 2);
    assert_contains(&error, "list.csv:1");
}
