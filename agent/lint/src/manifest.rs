//! A Kubernetes manifest. Whatever has `containers` is a pod's spec, so any controller's kind will do.

use gpuwarden_model::allocation::JobDetails;
use gpuwarden_model::history::RunQuery;
use gpuwarden_model::job::UNTAGGED;
use regex_lite::Regex;
use serde_json::Value;

use super::{JobRequest, LintContext, SESSIONS, takes_gpus};

/// Their pods may not have a deadline.
const SERVICES: [&str; 4] = ["Deployment", "ReplicaSet", "StatefulSet", "DaemonSet"];

struct Pod<'a> {
    /// The object that it is in.
    object: &'a Value,
    labels: &'a Value,
    spec: &'a Value,
    has_deadline: bool,
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn find<'a>(object: &'a Value, value: &'a Value, mut has_deadline: bool, pods: &mut Vec<Pod<'a>>) {
    let object = if value["apiVersion"].is_string() && value["metadata"].is_object() {
        value
    } else {
        object
    };
    let limits = [
        &value["activeDeadlineSeconds"],
        &value["spec"]["activeDeadlineSeconds"],
        &value["runPolicy"]["activeDeadlineSeconds"],
    ];
    has_deadline |= limits.iter().any(|own| own.is_number());
    if value["spec"]["containers"].is_array() {
        return pods.push(Pod {
            object,
            labels: &value["metadata"]["labels"],
            spec: &value["spec"],
            has_deadline,
        });
    }
    let fields = value.as_object().into_iter().flat_map(|own| own.values());
    fields.chain(items(value)).for_each(|own| find(object, own, has_deadline, pods));
}

pub(super) fn check(text: &str, site: &LintContext) -> Result<Vec<JobRequest>, String> {
    // As in kubectl, and Helm's helpers do repeat labels.
    let options =
        serde_saphyr::options! { duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins };
    let documents: Vec<Value> =
        serde_saphyr::from_multiple_with_options(text, options).map_err(|error| {
            let reason = error.to_string();
            format!(
                "it is no sbatch script, and as YAML: {}",
                reason.lines().next().unwrap_or_default().trim_start_matches("error: ")
            )
        })?;
    let is_only_comments = text.contains('#') && documents.iter().all(Value::is_null);
    if !is_only_comments && !documents.iter().any(|own| own["kind"].is_string()) {
        return Err("it is neither an sbatch script nor a Kubernetes manifest".into());
    }
    let (mut pods, sessions) = (Vec::new(), Regex::new(SESSIONS).expect("a valid pattern"));
    documents.iter().for_each(|own| find(own, own, false, &mut pods));
    Ok(pods.iter().map(|pod| pod.check(site, &sessions)).collect())
}

fn gpu_resources(container: &Value) -> impl Iterator<Item = String> {
    let lists = ["limits", "requests"].map(|own| container["resources"][own].as_object());
    let is_gpu =
        |name: &str| name.starts_with("nvidia.com/gpu") || name.starts_with("nvidia.com/mig-");
    lists
        .into_iter()
        .flatten()
        .flatten()
        .filter(move |(name, count)| is_gpu(name) && *count != 0 && *count != "0")
        .map(|own| own.0.clone())
}

fn has_gpus(container: &Value) -> bool {
    gpu_resources(container).next().is_some()
        || !items(&container["resources"]["claims"]).is_empty()
}

impl Pod<'_> {
    fn check(&self, site: &LintContext, sessions: &Regex) -> JobRequest {
        let (metadata, kind) =
            (&self.object["metadata"], self.object["kind"].as_str().unwrap_or("Pod"));
        let name = metadata["name"]
            .as_str()
            .or(metadata["generateName"].as_str())
            .unwrap_or_default()
            .trim_end_matches('-');
        let containers =
            || items(&self.spec["containers"]).iter().chain(items(&self.spec["initContainers"]));
        let place = format!("{kind}/{name}");
        let mut job = JobRequest {
            place: place.clone(),
            asks_for: containers().flat_map(gpu_resources).collect(),
            ..JobRequest::default()
        };
        for container in containers().filter(|own| !has_gpus(own)) {
            let takes = |own: &Value| {
                own["name"] == "NVIDIA_VISIBLE_DEVICES"
                    && (own["value"].is_number() || own["value"].as_str().is_some_and(takes_gpus))
            };
            if items(&container["env"]).iter().any(takes) {
                let text = format!(
                    "the container {} takes GPUs through NVIDIA_VISIBLE_DEVICES, and requests none",
                    container["name"]
                );
                job.find(
                    &place,
                    "unrequested_gpu",
                    text,
                    "drop the variable, and put nvidia.com/gpu under resources.limits",
                );
            }
        }
        if !containers().any(has_gpus) {
            return job;
        }
        let is_session = |own: &Value| {
            let words =
                items(&own["command"]).iter().chain(items(&own["args"])).filter_map(Value::as_str);
            let command = Vec::from_iter(words).join(" ");
            let is_notebook = command.is_empty()
                && own["image"]
                    .as_str()
                    .is_some_and(|own| own.contains("jupyter") || own.contains("notebook"));
            (own["stdin"] == true && own["tty"] == true)
                || is_notebook
                || sessions.is_match(&command)
        };
        // Its workers wait in sshd, and end with its launcher.
        if !self.has_deadline
            && kind != "MPIJob"
            && containers().filter(|own| has_gpus(own)).any(is_session)
        {
            let first = if SERVICES.contains(&kind) { "make it a Pod or a Job, and " } else { "" };
            job.find(
                &place,
                "no_time_limit",
                "an interactive session holds GPUs with no time limit",
                format!("{first}set activeDeadlineSeconds"),
            );
        }
        let (label, namespace) = (&site.owners.team_label, metadata["namespace"].as_str());
        let team_label =
            Some(&self.labels[label]).filter(|own| !own.is_null()).map(Value::to_string);
        let details = JobDetails {
            namespace: namespace.map(Into::into),
            team_label,
            ..JobDetails::default()
        };
        if [UNTAGGED, "default"].contains(&site.owners.teams.of(None, &details)) {
            job.find(
                &place,
                "no_team",
                "its pods name no team, and it has no namespace of its own",
                format!("give the pods the label {label}"),
            );
        }
        job.history = Some(RunQuery::Pods {
            namespace: namespace.unwrap_or("default").into(),
            name: name.into(),
        });
        job
    }
}
