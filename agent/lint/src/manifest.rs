//! A Kubernetes manifest. Whatever has `containers` is a pod's spec, so any controller's kind will do.

use gpuwarden_model::allocation::JobDetails;
use gpuwarden_model::history::RunQuery;
use serde_json::Value;
use serde_saphyr::DuplicateKeyPolicy;

use crate::commands::{names_a_session, takes_gpus};
use crate::request::{JobRequest, LintContext, LintError, Platform, UnrequestedGpus};

/// Their pods may not have a deadline.
const SERVICE_KINDS: [&str; 4] = ["Deployment", "ReplicaSet", "StatefulSet", "DaemonSet"];

struct PodTemplate<'a> {
    /// The innermost Kubernetes object that holds it.
    object: &'a Value,
    labels: &'a Value,
    spec: &'a Value,
    has_deadline: bool,
}

pub(crate) fn read(text: &str, context: &LintContext) -> Result<Vec<JobRequest>, LintError> {
    let documents = parse_yaml(text)?;
    let is_only_comments = text.contains('#') && documents.iter().all(Value::is_null);
    if !is_only_comments && !documents.iter().any(|document| document["kind"].is_string()) {
        return Err(LintError::UnknownFormat);
    }

    let mut pods = Vec::new();
    for document in &documents {
        find_pods(document, document, false, &mut pods);
    }
    Ok(pods.iter().map(|pod| pod.request(context)).collect())
}

fn parse_yaml(text: &str) -> Result<Vec<Value>, LintError> {
    // kubectl takes the last of a repeated key too, and Helm's helpers do repeat labels.
    let options = serde_saphyr::options! { duplicate_keys: DuplicateKeyPolicy::LastWins };
    serde_saphyr::from_multiple_with_options(text, options).map_err(|error| {
        // The other lines are an excerpt of the file.
        let message = error.to_string();
        let first_line = message.lines().next().unwrap_or_default();
        LintError::InvalidYaml { reason: first_line.trim_start_matches("error: ").into() }
    })
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// A deadline holds for every pod below the value that has it.
fn find_pods<'a>(
    value: &'a Value,
    outer_object: &'a Value,
    has_outer_deadline: bool,
    pods: &mut Vec<PodTemplate<'a>>,
) {
    let is_object = value["apiVersion"].is_string() && value["metadata"].is_object();
    let object = if is_object { value } else { outer_object };
    let deadline_holders = [value, &value["spec"], &value["runPolicy"]];
    let has_deadline = has_outer_deadline
        || deadline_holders.iter().any(|holder| holder["activeDeadlineSeconds"].is_number());

    if value["spec"]["containers"].is_array() {
        let labels = &value["metadata"]["labels"];
        pods.push(PodTemplate { object, labels, spec: &value["spec"], has_deadline });
        return;
    }
    let fields = value.as_object().into_iter().flat_map(|fields| fields.values());
    for child in fields.chain(items(value)) {
        find_pods(child, object, has_deadline, pods);
    }
}

fn gpu_resources(container: &Value) -> Vec<String> {
    let mut names = Vec::new();
    for list in ["limits", "requests"] {
        let Some(resources) = container["resources"][list].as_object() else { continue };
        for (name, count) in resources {
            let is_gpu = name.starts_with("nvidia.com/gpu") || name.starts_with("nvidia.com/mig-");
            if is_gpu && count != 0 && count != "0" {
                names.push(name.clone());
            }
        }
    }
    names
}

fn requests_gpus(container: &Value) -> bool {
    !gpu_resources(container).is_empty() || !items(&container["resources"]["claims"]).is_empty()
}

fn sets_visible_devices(container: &Value) -> bool {
    items(&container["env"]).iter().any(|variable| {
        let value = &variable["value"];
        variable["name"] == "NVIDIA_VISIBLE_DEVICES"
            && (value.is_number() || value.as_str().is_some_and(takes_gpus))
    })
}

fn is_session(container: &Value) -> bool {
    let words = items(&container["command"]).iter().chain(items(&container["args"]));
    let command = words.filter_map(Value::as_str).collect::<Vec<_>>().join(" ");
    let image = container["image"].as_str().unwrap_or_default();

    let has_terminal = container["stdin"] == true && container["tty"] == true;
    let is_notebook =
        command.is_empty() && (image.contains("jupyter") || image.contains("notebook"));
    has_terminal || is_notebook || names_a_session(&command)
}

impl PodTemplate<'_> {
    fn containers(&self) -> impl Iterator<Item = &Value> {
        items(&self.spec["containers"]).iter().chain(items(&self.spec["initContainers"]))
    }

    fn name(&self) -> &str {
        let metadata = &self.object["metadata"];
        let name = metadata["name"].as_str().or(metadata["generateName"].as_str());
        name.unwrap_or_default().trim_end_matches('-')
    }

    fn namespace(&self) -> Option<&str> {
        self.object["metadata"]["namespace"].as_str()
    }

    fn team(&self, context: &LintContext) -> String {
        let label = &self.labels[&context.owners.team_label];
        let details = JobDetails {
            namespace: self.namespace().map(Into::into),
            team_label: (!label.is_null()).then(|| label.to_string()),
            ..JobDetails::default()
        };
        context.owners.teams.of(None, &details).to_owned()
    }

    fn request(&self, context: &LintContext) -> JobRequest {
        let kind = self.object["kind"].as_str().unwrap_or("Pod");
        let mut request = JobRequest {
            place: format!("{kind}/{}", self.name()),
            platform: Platform::Kubernetes {
                team_label: context.owners.team_label.clone(),
                is_service: SERVICE_KINDS.contains(&kind),
            },
            gpu_types: self.containers().flat_map(gpu_resources).collect(),
            has_time_limit: self.has_deadline,
            ..JobRequest::default()
        };

        let (with_gpus, without_gpus): (Vec<_>, Vec<_>) =
            self.containers().partition(|container| requests_gpus(container));
        for container in without_gpus {
            if sets_visible_devices(container) {
                request
                    .unrequested_gpus
                    .push(UnrequestedGpus::Container(container["name"].to_string()));
            }
        }
        if with_gpus.is_empty() {
            return request;
        }

        // The workers of an MPIJob wait in sshd, and end with its launcher.
        if kind != "MPIJob" && with_gpus.into_iter().any(is_session) {
            request.session_place = Some(request.place.clone());
        }
        request.team = Some(self.team(context));
        request.run_query = Some(RunQuery::Pods {
            namespace: self.namespace().unwrap_or("default").into(),
            name: self.name().into(),
        });
        request
    }
}
