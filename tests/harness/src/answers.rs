//! Collects everything that the agent serves to one client, for tests that search it.

use crate::http::HttpClient;

const ACCEPT_OPEN_METRICS: (&str, &str) = ("Accept", "application/openmetrics-text");

/// Every route, and some requests that get an error.
const ROUTES: &[&str] = &[
    "/",
    "/metrics",
    "/health",
    "/healthz",
    "/readyz",
    "/nothing",
    "/control/save",
    "/api/v1/status",
    "/api/v1/incidents",
    "/api/v1/ledger",
    "/api/v1/traces",
    "/api/v1/traces?since=never",
    "/api/v1/history",
    "/api/v1/history?gpu=0",
    "/api/v1/jobs/",
];

impl HttpClient {
    /// Requests every route in each of its formats, including those of `job_ids`, and returns all
    /// the headers and bodies as one text.
    pub fn responses_of_all_routes(&self, job_ids: &[&str], headers: &[(&str, &str)]) -> String {
        let fixed_routes = ROUTES.iter().map(|route| route.to_string());
        let job_routes = job_ids.iter().map(|id| format!("/api/v1/jobs/{id}"));
        let open_metrics_headers = [headers, &[ACCEPT_OPEN_METRICS]].concat();

        let mut text = String::new();
        for route in fixed_routes.chain(job_routes) {
            for headers in [headers, &open_metrics_headers] {
                let reply = self.get(&route, headers).unwrap();
                text += &format!("{:?}\n{}\n", reply.headers, reply.text());
            }
        }
        text
    }
}

/// Fails if `text` contains any of `secrets`, and shows the line that does.
#[track_caller]
pub fn assert_contains_none(text: &str, secrets: &[&str]) {
    for secret in secrets {
        let line = text.lines().find(|line| line.contains(secret));
        assert!(line.is_none(), "{secret:?} is in {line:?}");
    }
}

/// Fails unless `text` contains all of `parts`.
#[track_caller]
pub fn assert_contains_all(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}
