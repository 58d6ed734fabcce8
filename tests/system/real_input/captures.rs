//! Healthy GPUs as `nvidia-smi -q` has described them, loaded into the fake driver.

use std::path::Path;

use gpuwarden_harness::{Agent, FakeGpu, FakeNode, FakeReading, GpuModel, MIB, Scrape, code};

use super::files::{real_files, release_binary};

/// The paths of a GPU's power draw in each format.
const POWER_PATHS: &str = "instant_power_draw|power_draw|Instantaneous Power Draw";

/// What `nvidia-smi` has said of one GPU.
#[derive(Default)]
struct CapturedGpu {
    /// Each value with its path, such as `/pci/replay_counter`, in the report's order.
    values: Vec<(String, String)>,
}

impl CapturedGpu {
    /// The first value whose path has one of the `endings`, which are separated by `|`. A value of
    /// `N/A` gives `None`.
    fn get(&self, endings: &str) -> Option<&str> {
        let matches =
            |path: &str| endings.split('|').any(|ending| path.ends_with(&format!("/{ending}")));
        let (_, value) = self.values.iter().find(|(path, _)| matches(path))?;
        if value == "N/A" { None } else { Some(value) }
    }

    /// The value as the number that NVML would give for it.
    fn number(&self, endings: &str) -> Option<f64> {
        let value = self.get(endings)?;
        Some(match value {
            "No" | "None" | "Disabled" | "Not Active" | "Success" => 0.0,
            "Yes" | "Enabled" | "Active" | "Healthy" => 1.0,
            "Completed" => 3.0,
            _ => value.split([' ', 'x']).next()?.parse().expect(value),
        })
    }
}

struct Capture {
    name: String,
    driver: String,
    gpus: Vec<CapturedGpu>,
}

/// A line's name and value, in either the XML or the text format.
fn name_and_value(line: &str) -> (&str, &str) {
    let line = line.trim();
    if let Some((tag, rest)) = line.strip_prefix('<').and_then(|rest| rest.split_once('>')) {
        return (tag, rest.split('<').next().unwrap());
    }
    match line.split_once(" : ") {
        Some((name, value)) => (name.trim(), value),
        None => (line, ""),
    }
}

/// Both of `nvidia-smi`'s formats show nesting by indentation.
fn parse(name: String, text: &str) -> Capture {
    let mut capture = Capture { name, driver: String::new(), gpus: Vec::new() };
    let mut parents = Vec::<(usize, &str)>::new();
    for line in text.lines() {
        let (name, value) = name_and_value(line);
        let indent = line.len() - line.trim_start().len();
        parents.retain(|&(parent_indent, _)| parent_indent < indent);
        parents.push((indent, name));

        if matches!(name, "driver_version" | "Driver Version") {
            capture.driver = value.into();
        } else if name.starts_with("gpu id=") || name.starts_with("GPU 0000") {
            capture.gpus.push(CapturedGpu::default());
        } else if let Some(gpu) = capture.gpus.last_mut() {
            let path = parents.iter().map(|(_, name)| format!("/{name}")).collect();
            gpu.values.push((path, value.trim().into()));
        }
    }
    capture
}

/// A text capture has a report of the GPU at rest, and one under load.
fn read_captures(path: &Path) -> Vec<Capture> {
    let text = std::fs::read_to_string(path).unwrap();
    let name = path.file_name().unwrap().display().to_string();
    if name.ends_with(".xml") {
        return vec![parse(name, &text)];
    }
    let reports = text.split("=NVSMI LOG=").skip(1).map(|rest| rest.split("\n#").next().unwrap());
    reports.map(|report| parse(name.clone(), report)).collect()
}

fn profile(captured: &CapturedGpu) -> GpuModel {
    match captured.get("product_architecture|Product Architecture").unwrap() {
        "Turing" | "Ada Lovelace" => GpuModel::T4,
        "Ampere" => GpuModel::A100,
        "Hopper" => GpuModel::H100,
        "Blackwell" => GpuModel::Gb200,
        other => panic!("no profile for {other}"),
    }
}

fn load(gpu: &FakeGpu, captured: &CapturedGpu) {
    load_readings(gpu, captured);
    load_fabric_and_throttling(gpu, captured);
    if gpu.mig_mode.read() == Ok(1) {
        gpu.create_instance(0, 1, 3);
    }
}

fn load_readings(gpu: &FakeGpu, captured: &CapturedGpu) {
    let mebi = MIB as f64;
    // Each row has a reading, the factor from `nvidia-smi`'s unit to NVML's, and the paths.
    #[rustfmt::skip]
    let readings: [(&FakeReading, f64, &str); 30] = [
        (&gpu.mig_mode, 1.0, "current_mig|MIG Mode/Current"),
        (&gpu.recovery_action, 1.0, "gpu_recovery_action|GPU Recovery Action"),
        (&gpu.pcie_max_generation, 1.0, "max_link_gen|PCIe Generation/Max"),
        (&gpu.pcie_generation, 1.0, "current_link_gen|PCIe Generation/Current"),
        (&gpu.pcie_max_width, 1.0, "max_link_width|Link Width/Max"),
        (&gpu.pcie_width, 1.0, "current_link_width|Link Width/Current"),
        (&gpu.pcie_replays, 1.0, "replay_counter|Replays Since Reset"),
        (&gpu.memory_total_bytes, mebi, "fb_memory_usage/total|FB Memory Usage/Total"),
        (&gpu.memory_used_bytes, mebi, "fb_memory_usage/used|FB Memory Usage/Used"),
        (&gpu.utilization_percent, 1.0, "gpu_util|Utilization/GPU"),
        (&gpu.ecc_enabled, 1.0, "current_ecc|ECC Mode/Current"),
        (&gpu.ecc_corrected, 1.0, "volatile/dram_correctable|Volatile/DRAM Correctable"),
        (&gpu.ecc_uncorrected, 1.0, "volatile/dram_uncorrectable|Volatile/DRAM Uncorrectable"),
        (&gpu.lifetime_ecc_corrected, 1.0, "aggregate/dram_correctable|Aggregate/DRAM Correctable"),
        (&gpu.lifetime_ecc_uncorrected, 1.0, "aggregate/dram_uncorrectable|Aggregate/DRAM Uncorrectable"),
        (&gpu.sram_threshold_exceeded, 1.0, "sram_threshold_exceeded|SRAM Threshold Exceeded"),
        (&gpu.memory_unrepairable, 1.0, "unrepairable_memory|Unrepairable Memory"),
        (&gpu.retired_corrected, 1.0, "multiple_single_bit_retirement/retired_count|Single Bit ECC"),
        (&gpu.retired_uncorrected, 1.0, "double_bit_retirement/retired_count|Double Bit ECC"),
        (&gpu.retirement_pending, 1.0, "pending_retirement|Pending Page Blacklist"),
        (&gpu.remapped_corrected, 1.0, "remapped_row_corr|Remapped Rows/Correctable Error"),
        (&gpu.remapped_uncorrected, 1.0, "remapped_row_unc|Remapped Rows/Uncorrectable Error"),
        (&gpu.remap_pending, 1.0, "remapped_row_pending|Remapped Rows/Pending"),
        (&gpu.remap_failed, 1.0, "remapped_row_failure|Remapping Failure Occurred"),
        (&gpu.celsius, 1.0, "gpu_temp|GPU Current Temp"),
        (&gpu.memory_celsius, 1.0, "memory_temp|Memory Current Temp"),
        (&gpu.instant_milliwatts, 1e3, POWER_PATHS),
        (&gpu.limit_milliwatts, 1e3, "current_power_limit|Current Power Limit"),
        (&gpu.sm_megahertz, 1.0, "clocks/sm_clock|Clocks/SM"),
        (&gpu.fabric_state, 1.0, "fabric/state|Fabric/State"),
    ];
    for (reading, factor, endings) in readings {
        match captured.number(endings) {
            Some(value) => reading.set((value * factor).round() as u64),
            None => reading.fail(code::NOT_SUPPORTED),
        }
    }
}

fn load_fabric_and_throttling(gpu: &FakeGpu, captured: &CapturedGpu) {
    let or_zero = |endings| captured.number(endings).unwrap_or(0.0) as u64;
    gpu.fabric_status.set(or_zero("fabric/status|Fabric/Status"));
    gpu.fabric_summary.set(or_zero("health/summary|Health/Summary"));

    let reasons = [
        (0x4, "clocks_event_reason_sw_power_cap|Clocks Event Reasons/SW Power Cap"),
        (0x8, "clocks_event_reason_hw_slowdown|Clocks Event Reasons/HW Slowdown"),
        (0x20, "clocks_event_reason_sw_thermal_slowdown|Clocks Event Reasons/SW Thermal Slowdown"),
        (0x40, "clocks_event_reason_hw_thermal_slowdown|HW Slowdown/HW Thermal Slowdown"),
        (0x80, "clocks_event_reason_hw_power_brake_slowdown|HW Power Brake Slowdown"),
    ];
    let mask = reasons.into_iter().map(|(bit, endings)| bit * or_zero(endings)).sum();
    gpu.throttle_mask.set(mask);
}

fn node_from(capture: &Capture) -> FakeNode {
    let profiles: Vec<_> = capture.gpus.iter().map(profile).collect();
    let node = FakeNode::with_profiles(&profiles);

    let mut version = [0; 3];
    for (number, text) in version.iter_mut().zip(capture.driver.split('.')) {
        *number = text.parse().unwrap();
    }
    node.set_driver_version(version);

    for (gpu, captured) in node.gpus.iter().zip(&capture.gpus) {
        load(gpu, captured);
    }
    node
}

/// Returns the last scrape.
fn assert_no_anomaly_for(agent: &Agent, capture: &Capture, seconds: u32) -> Scrape {
    let samples = 10 * seconds * capture.gpus.len() as u32;
    agent.check_during_samples(samples, |scrape| {
        let is_anomaly = |line: &&str| line.starts_with("gpu_") && line.contains("anomaly{");
        let anomalies: Vec<_> = scrape.text.lines().filter(is_anomaly).collect();
        assert_eq!(anomalies, [""; 0], "{}", capture.name);
    })
}

fn assert_healthy_at_rest_and_under_load(capture: &Capture, binary: &str) {
    let node = node_from(capture);
    let gpu_count = capture.gpus.len();
    // The grace periods are short, so that a fault would show while the test watches.
    let settings = "health.fabric_grace = '1s'\nhealth.unreadable_after = '1s'";
    let agent = Agent::start(&mut node.run(binary, settings));

    let scrape = assert_no_anomaly_for(&agent, capture, 12);
    assert_eq!(scrape.values("gpu_health"), vec![0.0; gpu_count], "{}", capture.name);
    let watts: Vec<_> = capture.gpus.iter().map(|gpu| gpu.number(POWER_PATHS).unwrap()).collect();
    assert_eq!(scrape.values("gpu_power_watts"), watts, "{}", capture.name);

    // Most captures are of a GPU at rest, and a narrow link is judged only under load.
    for gpu in &node.gpus[..gpu_count] {
        gpu.utilization_percent.set(100);
    }
    assert_no_anomaly_for(&agent, capture, 33);
}

#[test]
#[ignore = "needs the packages and ../shared/data: run tests/system/run"]
fn real_data_no_captured_gpu_raises_anything() {
    let mut files = real_files("captures", ".xml");
    files.extend(real_files("captures/nvidia_gpu_exporter", ".txt"));
    let captures: Vec<_> = files.iter().flat_map(|path| read_captures(path)).collect();
    assert_eq!(captures.len(), 20);

    let folder = tempfile::tempdir().unwrap();
    let binary = release_binary(folder.path());
    std::thread::scope(|scope| {
        for capture in &captures {
            scope.spawn(|| {
                assert_healthy_at_rest_and_under_load(capture, &binary);
                let model = capture.gpus[0].get("product_name|Product Name").unwrap();
                println!("{}: {model}", capture.name);
            });
        }
    });
}
