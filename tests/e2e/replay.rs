//! `replay`, on made-up logs and on real ones.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use gpuwarden_harness::wait_until;
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::{assert_contains, finish, gpuwarden};

fn file(text: &str) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    file
}

fn stamp(milliseconds: u32) -> String {
    let (minute, second) = (milliseconds / 60_000, milliseconds / 1_000 % 60);
    format!("2026/07/03 22:{minute:02}:{second:02}.{:03}", milliseconds % 1_000)
}

fn replay(log: &Path, settings: &str) -> (Value, String) {
    let config = file(settings);
    let (json, log) =
        finish(gpuwarden(["replay", "--json", "--config"]).arg(config.path()).arg(log), 0);
    (serde_json::from_str(&json).unwrap(), log)
}

#[test]
fn several_gpus_are_summed_up_and_flagged_on_the_traces_clock() {
    let mut log = "timestamp, index, utilization.gpu [%], power.draw [W], ecc.errors.corrected.volatile.total\n".to_owned();
    for t in (0..=100_000).step_by(500) {
        let (now, errors) = (stamp(t), t.saturating_sub(80_000) * 2);
        log += &format!(
            "{now}, 2, 50 %, 400.00 W, {errors}\n{now}, 5, 0 %, [N/A], 0\n{now}, 7, [Unknown Error], 70.00 W, [N/A]\n"
        );
    }
    let log = file(&(log + "2026/07/03 22:01:40.500, 2, 5"));
    let (summary, warnings) = replay(log.path(), "idle.after = '1m'");
    assert_contains(&warnings, "line 605: skipped a line that looks cut off");

    let flat =
        |value: f64| json!({"min": value, "mean": value, "p50": value, "p95": value, "max": value});
    let busy = json!({
        "gpu": 2, "uuid": null, "model": null, "samples": 201, "seconds": 100.0, "gap_seconds": 0.0, "energy_joules": 40_000.0,
        "busy_seconds": 50.0, "longest_inactive_seconds": 0.0,
        "power_watts": flat(400.0), "utilization_ratio": flat(0.5),
    });
    let gpus = &summary["gpus"];
    assert_eq!(gpus[0], busy);
    assert_eq!(gpus[1]["longest_inactive_seconds"], 100.0);
    for (gpu, field) in [
        (1, "energy_joules"),
        (1, "power_watts"),
        (2, "busy_seconds"),
        (2, "longest_inactive_seconds"),
        (2, "utilization_ratio"),
    ] {
        assert_eq!(gpus[gpu].get(field), Some(&Value::Null), "{field}");
    }
    let brief =
        |event: &Value| json!([event["seconds"], event["gpu"], event["kind"], event["severity"]]);
    let events: Value = summary["events"].as_array().unwrap().iter().map(brief).collect();
    assert_eq!(
        events,
        json!([
            [60.0, 5, "idle", null],
            [80.5, 2, "ecc_rate", "warning"],
            [81.5, 2, "ecc_rate", "critical"]
        ])
    );

    let (tables, _) = finish(gpuwarden(["replay", "--config", "/dev/null"]).arg(log.path()), 0);
    assert_contains(&tables, "2026/07/03 22:01:21.500  2    ecc_rate critical raised");
}

#[test]
fn a_log_taken_once_a_second_shows_idleness_and_a_coarser_one_only_totals() {
    let log = |period: u32| {
        let rows: String = (0..=100).map(|n| format!("{}, 0, 100\n", stamp(n * period))).collect();
        replay(file(&format!("timestamp, utilization.gpu, power.draw\n{rows}")).path(), "")
    };
    assert_eq!(log(1_020).0["gpus"][0]["longest_inactive_seconds"], 102.0);
    let (summary, warnings) = log(5_000);
    assert_eq!(summary["gpus"][0]["energy_joules"], 50_000.0);
    assert_eq!(summary["gpus"][0]["longest_inactive_seconds"], Value::Null);
    assert_contains(&warnings, "too coarse");
}

#[test]
fn a_bad_log_fails_with_its_name_the_line_and_the_cause() {
    let log =
        file(&format!("timestamp, power.draw [W]\n{0}, 70 W\n{0}, lots\n{0}, 70 W\n", stamp(0)));
    let (stdout, error) = finish(gpuwarden(["replay"]).arg(log.path()), 1);
    assert_eq!(stdout, "");
    assert_contains(
        &error,
        &format!("{}: line 3: power.draw \"lots\" is not a number", log.path().display()),
    );
}

#[test]
fn a_log_is_read_as_it_arrives_and_progress_is_shown() {
    let stderr = NamedTempFile::new().unwrap();
    let mut command = gpuwarden(["replay", "-", "--json"]);
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(stderr.reopen().unwrap())
        .spawn()
        .unwrap();
    let (mut input, mut rows) = (child.stdin.take().unwrap(), 0);
    writeln!(input, "timestamp, power.draw [W]").unwrap();
    wait_until("progress is logged", || {
        rows += 1;
        writeln!(input, "{}, 70.00 W", stamp(rows * 100)).unwrap();
        std::fs::read_to_string(&stderr).unwrap().contains("INFO read ")
    });
    drop(input);
    let summary: Value = serde_json::from_slice(&child.wait_with_output().unwrap().stdout).unwrap();
    assert_eq!(summary["gpus"][0]["samples"], rows);
}

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let entries = folder.read_dir().expect("the data folder").map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

fn data(folder: &str) -> Vec<PathBuf> {
    files_under(&crate::real_data(folder))
}

/// Seconds of the day and value for the first of `names` that a clean one-GPU log has.
fn column(log: &str, names: &[&str]) -> Option<Vec<(f64, f64)>> {
    let header: Vec<_> = log.lines().next()?.split(", ").collect();
    let place = names.iter().find_map(|name| header.iter().position(|column| column == name))?;
    let point = |line: &str| {
        let time = line[11..23]
            .split(':')
            .fold(0.0, |sum, part| sum * 60.0 + part.parse::<f64>().unwrap());
        (time, line.split(", ").nth(place).unwrap().split(' ').next().unwrap().parse().unwrap())
    };
    Some(log.lines().skip(1).map(point).collect())
}

#[test]
#[ignore = "reads third-party logs in ../shared/data, which are not part of the repository"]
fn real_data_replays_to_what_its_rows_add_up_to() {
    let traces =
        data("traces").into_iter().filter(|path| path.to_string_lossy().ends_with("data.csv"));
    let logs: Vec<_> = traces.map(|path| std::fs::read_to_string(path).unwrap()).collect();
    assert_eq!(logs.len(), 7);
    for log in logs {
        let (summary, warnings) = replay(file(&log).path(), "");
        let gpu = &summary["gpus"][0];
        assert!(!warnings.contains("WARN"), "{warnings}");
        assert_eq!(gpu["samples"], log.lines().count() - 1);
        for (names, scale, stats, total) in [
            (
                &["power.draw.instant [W]", "power.draw [W]"][..],
                1.0,
                "power_watts",
                "energy_joules",
            ),
            (&["utilization.gpu [%]"], 100.0, "utilization_ratio", "busy_seconds"),
        ] {
            let Some(points) = column(&log, names) else {
                assert!(gpu[stats].is_null() && gpu[total].is_null());
                continue;
            };
            let near = |found: &Value, expected: f64, within: f64| {
                let error = (found.as_f64().unwrap() * scale - expected).abs();
                assert!(error <= expected * within + 1e-9, "{stats}: {found} against {expected}");
            };
            near(
                &gpu[total],
                points.windows(2).map(|pair| pair[0].1 * (pair[1].0 - pair[0].0)).sum(),
                0.005,
            );
            let mut values: Vec<_> = points.iter().map(|point| point.1).collect();
            values.sort_by(f64::total_cmp);
            near(&gpu[stats]["mean"], values.iter().sum::<f64>() / values.len() as f64, 1e-9);
            for (stat, percent, within) in
                [("min", 0, 0.0), ("p50", 50, 0.001), ("p95", 95, 0.001), ("max", 100, 0.0)]
            {
                near(
                    &gpu[stats][stat],
                    values[(values.len() * percent).div_ceil(100).max(1) - 1],
                    within,
                );
            }
        }
    }
}

#[test]
#[ignore = "reads third-party captures in ../shared/data, which are not part of the repository"]
fn real_data_with_every_column_of_nvidia_smi_replays() {
    let captures =
        data("captures/nvidia_gpu_exporter").into_iter().filter(|path| !path.ends_with("LICENSE"));
    let mut replayed = 0;
    for capture in captures.map(|path| std::fs::read_to_string(path).unwrap()) {
        let lines: Vec<_> = capture.lines().collect();
        for query in
            lines.windows(2).filter(|pair| pair[0].starts_with("timestamp, driver_version"))
        {
            let log = query.join("\n") + "\n";
            let watts = column(&log, &["power.draw.instant [W]"]).unwrap()[0].1;
            assert_eq!(replay(file(&log).path(), "").0["gpus"][0]["power_watts"]["max"], watts);
            replayed += 1;
        }
    }
    assert!(replayed >= 6);
}

#[test]
fn rounded_timestamps_lose_no_time_and_real_gaps_are_named() {
    let times = (0..=100).map(|n| n * 1_200).chain([720_000]);
    let rows: String = times.map(|t| format!("{}, 100\n", &stamp(t)[..19])).collect();
    let (summary, warnings) =
        replay(file(&format!("timestamp, utilization.gpu\n{rows}")).path(), "");
    let gpu = &summary["gpus"][0];
    assert_eq!([&gpu["busy_seconds"], &gpu["gap_seconds"]], [120.0, 600.0]);
    assert_contains(&warnings, "10m of 12m lie in gaps");
}
