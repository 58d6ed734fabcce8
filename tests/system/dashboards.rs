//! The rules and the dashboards, in a real Prometheus. Grafana itself is not run.

use gpuwarden_harness::{Agent, command};
use regex_lite::Regex;
use serde_json::{Value, json};

use crate::BINARY;
use crate::artefacts::{checkout, sh};
use crate::prometheus::Prometheus;

/// The texts of the files in that folder of `packaging/` whose names end so.
fn files(folder: &str, ending: &str) -> Vec<String> {
    let all = checkout().join("packaging").join(folder).read_dir().unwrap();
    let paths = all.map(|own| own.unwrap().path());
    let chosen = paths.filter(|path| path.to_string_lossy().ends_with(ending));
    chosen.map(|path| std::fs::read_to_string(path).unwrap()).collect()
}

fn items<'a>(of: &'a Value, key: &str) -> &'a [Value] {
    of[key].as_array().expect(key)
}

fn rules() -> Vec<Value> {
    let parse = |text: String| serde_saphyr::from_str(&text).unwrap();
    let files: Vec<Value> = files("prometheus", ".rules.yml").into_iter().map(parse).collect();
    let groups = files.iter().flat_map(|file| items(file, "groups"));
    groups.flat_map(|group| items(group, "rules")).cloned().collect()
}

#[test]
#[ignore = "needs promtool: run tests/system/run"]
fn every_rule_is_tested_and_reads_real_metrics_and_every_alert_has_a_runbook() {
    sh(&checkout().join("packaging/prometheus"), "promtool test rules *.test.yml");
    let (tests, metric) =
        (files("prometheus", ".test.yml").concat(), Regex::new(r"\bgpu\w+").unwrap());
    for rule in rules() {
        let name = rule["alert"].as_str().or(rule["record"].as_str()).unwrap();
        assert!(tests.contains(name), "{name} has no test");
        assert_eq!(rule["alert"].is_string(), rule["annotations"]["runbook"].is_string(), "{name}");
        let metrics = metric.find_iter(rule["expr"].as_str().unwrap()).map(|own| own.as_str());
        for metric in metrics.filter(|own| own.contains('_')) {
            let row = format!("| `{metric}` |");
            assert!(
                include_str!("../../docs/reference/metrics.md").contains(&row),
                "{name} reads {metric}"
            );
        }
    }
}

#[test]
#[ignore = "needs Prometheus: run tests/system/run"]
fn every_panel_and_recording_rule_has_an_answer_on_the_demo() {
    let demo = Agent::start(command(BINARY).args(["demo", "--listen", "127.0.0.1:0"]));
    let prometheus = Prometheus::start(&[demo.address], json!({}));
    prometheus.ask(r#"ALERTS{alertname="GPUCritical",alertstate="firing",gpu="6"}"#);
    let idle = prometheus.ask(r#"ALERTS{alertname="GPUJobIdle",user="notebook"}"#);
    rules()
        .iter()
        .filter_map(|rule| rule["record"].as_str())
        .for_each(|own| _ = prometheus.ask(own));

    let (dashboards, legend) = (files("grafana", ".json"), Regex::new(r"\{\{(\w+)\}\}").unwrap());
    assert_eq!(dashboards.len(), 3);
    for text in dashboards {
        let text = text.replace("$__rate_interval", "1m").replace("$__range", "6h");
        let text = text.replace("$job_id", idle["metric"]["job_id"].as_str().unwrap());
        let text = text.replace("$instance", &demo.address.to_string()).replace("$cluster", ".*");
        let dashboard: Value = serde_json::from_str(&text).unwrap();
        for variable in
            items(&dashboard["templating"], "list").iter().filter(|own| own["type"] == "query")
        {
            let query = variable["query"].as_str().unwrap().strip_prefix("label_values(").unwrap();
            let (selector, label) = query.trim_end_matches(')').rsplit_once(", ").unwrap();
            assert!(prometheus.ask(selector)["metric"][label].is_string(), "{query}");
        }
        for target in items(&dashboard, "panels").iter().flat_map(|panel| items(panel, "targets")) {
            let series = prometheus.ask(target["expr"].as_str().unwrap());
            for label in legend.captures_iter(target["legendFormat"].as_str().unwrap_or_default()) {
                assert!(series["metric"][&label[1]].is_string(), "{target}");
            }
        }
    }
}
