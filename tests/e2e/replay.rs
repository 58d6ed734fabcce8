//! `replay`, on made-up logs and on real ones.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use gpuwarden_harness::wait_until;
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::{assert_contains, finish, gpuwarden, real_data};

fn file(contents: impl AsRef<[u8]>) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, contents).unwrap();
    file
}

fn timestamp(milliseconds: u32) -> String {
    let minute = milliseconds / 60_000;
    let second = milliseconds / 1_000 % 60;
    format!("2026/07/03 22:{minute:02}:{second:02}.{:03}", milliseconds % 1_000)
}

struct ReplayOutput {
    summary: Value,
    warnings: String,
}

fn replay_with_settings(log: impl AsRef<[u8]>, settings: &str) -> ReplayOutput {
    let log = file(log);
    let config = file(settings);
    let mut command = gpuwarden(["replay", "--json", "--config"]);
    let (json, warnings) = finish(command.arg(config.path()).arg(log.path()), 0);
    ReplayOutput { summary: serde_json::from_str(&json).unwrap(), warnings }
}

fn replay(log: impl AsRef<[u8]>) -> ReplayOutput {
    replay_with_settings(log, "")
}

/// 100 seconds of three GPUs. GPU 2 is busy, and its memory errors climb after 80 seconds. GPU 5 is
/// idle and has no power reading. GPU 7 has no utilization.
fn three_gpu_log() -> String {
    let mut log = "timestamp, index, utilization.gpu [%], power.draw [W], \
                   ecc.errors.corrected.volatile.total\n"
        .to_owned();
    for milliseconds in (0..=100_000).step_by(500) {
        let now = timestamp(milliseconds);
        let errors = milliseconds.saturating_sub(80_000) * 2;
        log += &format!("{now}, 2, 50 %, 400.00 W, {errors}\n");
        log += &format!("{now}, 5, 0 %, [N/A], 0\n");
        log += &format!("{now}, 7, [Unknown Error], 70.00 W, [N/A]\n");
    }
    log
}

/// 101 rows of one GPU that is idle at 100 W.
fn idle_log(period_milliseconds: u32) -> String {
    let mut log = "timestamp, utilization.gpu, power.draw\n".to_owned();
    for row in 0..=100 {
        log += &format!("{}, 0, 100\n", timestamp(row * period_milliseconds));
    }
    log
}

#[test]
fn each_gpu_is_summed_up() {
    let gpus = &replay(three_gpu_log()).summary["gpus"];
    let constant =
        |value: f64| json!({"min": value, "mean": value, "p50": value, "p95": value, "max": value});
    let busy_gpu = json!({
        "gpu": 2,
        "uuid": null,
        "model": null,
        "samples": 201,
        "seconds": 100.0,
        "gap_seconds": 0.0,
        "energy_joules": 40_000.0,
        "busy_seconds": 50.0,
        "longest_inactive_seconds": 0.0,
        "power_watts": constant(400.0),
        "utilization_ratio": constant(0.5),
    });
    assert_eq!(gpus[0], busy_gpu);
    assert_eq!(gpus[1]["longest_inactive_seconds"], 100.0);
}

#[test]
fn what_the_log_lacks_is_null() {
    let gpus = &replay(three_gpu_log()).summary["gpus"];
    for field in ["energy_joules", "power_watts"] {
        assert_eq!(gpus[1].get(field), Some(&Value::Null), "{field}");
    }
    for field in ["busy_seconds", "longest_inactive_seconds", "utilization_ratio"] {
        assert_eq!(gpus[2].get(field), Some(&Value::Null), "{field}");
    }
}

#[test]
fn flags_are_raised_on_the_logs_clock() {
    let summary = replay_with_settings(three_gpu_log(), "idle.after = '1m'").summary;
    let main_fields =
        |event: &Value| json!([event["seconds"], event["gpu"], event["kind"], event["severity"]]);
    let events: Value = summary["events"].as_array().unwrap().iter().map(main_fields).collect();
    let expected = json!([
        [60.0, 5, "idle", null],
        [80.5, 2, "ecc_rate", "warning"],
        [81.5, 2, "ecc_rate", "critical"]
    ]);
    assert_eq!(events, expected);
}

#[test]
fn the_table_shows_a_flag_with_the_logs_timestamp() {
    let log = file(three_gpu_log());
    let (tables, _) = finish(gpuwarden(["replay", "--config", "/dev/null"]).arg(log.path()), 0);
    assert_contains(&tables, "2026/07/03 22:01:21.500  2    ecc_rate critical raised");
}

#[test]
fn a_last_line_that_was_cut_off_is_skipped_with_a_warning() {
    let output = replay(three_gpu_log() + "2026/07/03 22:01:40.500, 2, 5");
    assert_eq!(output.summary, replay(three_gpu_log()).summary);
    assert_contains(&output.warnings, "line 605: skipped a line that looks cut off");
}

#[test]
fn a_log_with_a_byte_order_mark_reads_the_same_in_utf_8_and_utf_16() {
    let expected = replay(three_gpu_log()).summary;
    let text = format!("\u{feff}{}", three_gpu_log().replace('\n', "\r\n"));
    let little_endian: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let big_endian: Vec<u8> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
    for log in [text.into_bytes(), little_endian, big_endian] {
        assert_eq!(replay(log).summary, expected);
    }
}

#[test]
fn a_log_taken_once_a_second_shows_idleness() {
    assert_eq!(replay(idle_log(1_020)).summary["gpus"][0]["longest_inactive_seconds"], 102.0);
}

#[test]
fn a_coarser_log_shows_only_totals() {
    let output = replay(idle_log(5_000));
    let gpu = &output.summary["gpus"][0];
    assert_eq!(gpu["energy_joules"], 50_000.0);
    assert_eq!(gpu["longest_inactive_seconds"], Value::Null);
    assert_contains(&output.warnings, "too coarse");
}

/// A busy GPU, read every 1.2 seconds for two minutes, with timestamps in whole seconds.
fn log_with_rounded_timestamps() -> String {
    let mut log = "timestamp, utilization.gpu\n".to_owned();
    for row in 0..=100 {
        let exact = timestamp(row * 1_200);
        let (whole_seconds, _) = exact.split_once('.').unwrap();
        log += &format!("{whole_seconds}, 100\n");
    }
    log
}

#[test]
fn rounded_timestamps_lose_no_time() {
    let gpu = &replay(log_with_rounded_timestamps()).summary["gpus"][0];
    assert_eq!(gpu["busy_seconds"], 120.0);
    assert_eq!(gpu["gap_seconds"], 0.0);
}

#[test]
fn a_gap_adds_to_no_total_and_is_named() {
    let output = replay(log_with_rounded_timestamps() + "2026/07/03 22:12:00, 100\n");
    let gpu = &output.summary["gpus"][0];
    assert_eq!(gpu["busy_seconds"], 120.0);
    assert_eq!(gpu["gap_seconds"], 600.0);
    assert_contains(&output.warnings, "10m of 12m lie in gaps");
}

#[test]
fn a_bad_log_fails_with_its_name_the_line_and_the_cause() {
    let now = timestamp(0);
    let log = file(format!("timestamp, power.draw [W]\n{now}, 70 W\n{now}, lots\n{now}, 70 W\n"));
    let (stdout, error) = finish(gpuwarden(["replay"]).arg(log.path()), 1);
    assert_eq!(stdout, "");
    let expected = format!("{}: line 3: power.draw \"lots\" is not a number", log.path().display());
    assert_contains(&error, &expected);
}

#[test]
fn a_log_is_read_as_it_arrives_and_progress_is_shown() {
    let stderr = NamedTempFile::new().unwrap();
    let mut child = gpuwarden(["replay", "-", "--json"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(stderr.reopen().unwrap())
        .spawn()
        .unwrap();

    let mut input = child.stdin.take().unwrap();
    let mut row_count = 0;
    writeln!(input, "timestamp, power.draw [W]").unwrap();
    wait_until("progress is logged", || {
        row_count += 1;
        writeln!(input, "{}, 70.00 W", timestamp(row_count * 100)).unwrap();
        std::fs::read_to_string(&stderr).unwrap().contains("INFO read ")
    });
    drop(input);

    let summary: Value = serde_json::from_slice(&child.wait_with_output().unwrap().stdout).unwrap();
    assert_eq!(summary["gpus"][0]["samples"], row_count);
}

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in folder.read_dir().expect("the data folder") {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(files_under(&path));
        } else {
            files.push(path);
        }
    }
    files
}

struct ColumnValue {
    second_of_day: f64,
    value: f64,
}

/// Reads the first of `names` that a clean log of one GPU has, without the product's reader.
fn read_column(log: &str, names: &[&str]) -> Option<Vec<ColumnValue>> {
    let mut lines = log.lines();
    let header: Vec<_> = lines.next()?.split(", ").collect();
    let position = names.iter().find_map(|name| header.iter().position(|title| title == name))?;

    let mut column = Vec::new();
    for line in lines {
        let cells: Vec<_> = line.split(", ").collect();
        let (_, time) = cells[0].split_once(' ').unwrap();
        let time_parts = time.split(':').map(|part| part.parse::<f64>().unwrap());
        let second_of_day = time_parts.fold(0.0, |sum, part| sum * 60.0 + part);
        let digits = cells[position].split(' ').next().unwrap();
        column.push(ColumnValue { second_of_day, value: digits.parse().unwrap() });
    }
    Some(column)
}

/// Compares a GPU's statistics and total with a column, whose values are `scale` times as large.
fn assert_matches_column(
    stats: &Value,
    total: &Value,
    column: Option<Vec<ColumnValue>>,
    scale: f64,
) {
    let Some(column) = column else {
        assert!(stats.is_null() && total.is_null());
        return;
    };
    let assert_near = |found: &Value, expected: f64, tolerance: f64| {
        let error = (found.as_f64().unwrap() * scale - expected).abs();
        assert!(error <= expected * tolerance + 1e-9, "{found} against {expected}, in {stats}");
    };

    let area =
        |pair: &[ColumnValue]| pair[0].value * (pair[1].second_of_day - pair[0].second_of_day);
    assert_near(total, column.windows(2).map(area).sum(), 0.005);

    let mut values: Vec<_> = column.iter().map(|cell| cell.value).collect();
    values.sort_by(f64::total_cmp);
    let percentile = |percent: usize| values[(values.len() * percent).div_ceil(100).max(1) - 1];
    assert_near(&stats["mean"], values.iter().sum::<f64>() / values.len() as f64, 1e-9);
    assert_near(&stats["min"], percentile(0), 0.0);
    assert_near(&stats["p50"], percentile(50), 0.001);
    assert_near(&stats["p95"], percentile(95), 0.001);
    assert_near(&stats["max"], percentile(100), 0.0);
}

#[test]
#[ignore = "reads third-party logs in ../shared/data, which are not part of the repository"]
fn real_data_replays_to_what_its_rows_add_up_to() {
    let mut paths = files_under(&real_data("traces"));
    paths.retain(|path| path.to_string_lossy().ends_with("data.csv"));
    assert_eq!(paths.len(), 7);

    for path in paths {
        let log = std::fs::read_to_string(path).unwrap();
        let output = replay(&log);
        let gpu = &output.summary["gpus"][0];
        assert!(!output.warnings.contains("WARN"), "{}", output.warnings);
        assert_eq!(gpu["samples"], log.lines().count() - 1);

        let watts = read_column(&log, &["power.draw.instant [W]", "power.draw [W]"]);
        assert_matches_column(&gpu["power_watts"], &gpu["energy_joules"], watts, 1.0);
        let percent = read_column(&log, &["utilization.gpu [%]"]);
        assert_matches_column(&gpu["utilization_ratio"], &gpu["busy_seconds"], percent, 100.0);
    }
}

#[test]
#[ignore = "reads third-party captures in ../shared/data, which are not part of the repository"]
fn real_data_with_every_column_of_nvidia_smi_replays() {
    let mut paths = files_under(&real_data("captures/nvidia_gpu_exporter"));
    paths.retain(|path| !path.ends_with("LICENSE"));

    let mut replayed_count = 0;
    for path in paths {
        let capture = std::fs::read_to_string(path).unwrap();
        let lines: Vec<_> = capture.lines().collect();
        let queries =
            lines.windows(2).filter(|pair| pair[0].starts_with("timestamp, driver_version"));
        for header_and_row in queries {
            let log = header_and_row.join("\n") + "\n";
            let watts = read_column(&log, &["power.draw.instant [W]"]).unwrap()[0].value;
            assert_eq!(replay(&log).summary["gpus"][0]["power_watts"]["max"], watts);
            replayed_count += 1;
        }
    }
    assert!(replayed_count >= 6);
}
