//! What is sent to a server with Prometheus's API, and what is made of its failures.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::path::Path;

use crate::report::file;
use crate::{assert_contains, gpuwarden, stderr_of};

/// A server on loopback that gives one prepared answer.
struct FakePrometheus {
    listener: TcpListener,
    status: u16,
    body: &'static str,
}

/// What a report that failed has sent and printed.
struct FailedReport {
    request: String,
    error: String,
}

impl FakePrometheus {
    fn answering(status: u16, body: &'static str) -> Self {
        // IPv6 comes first, because the brackets in its addresses are easy to get wrong.
        let listener =
            TcpListener::bind("[::1]:0").or_else(|_| TcpListener::bind("127.0.0.1:0")).unwrap();
        Self { listener, status, body }
    }

    fn url(&self) -> String {
        format!("http://{}/mimir", self.listener.local_addr().unwrap())
    }

    /// Answers one request, and returns it.
    fn serve_once(&self) -> String {
        let (stream, _) = self.listener.accept().unwrap();
        let mut stream = BufReader::new(stream);
        let mut request = String::new();
        while !request.ends_with("\r\n\r\n") {
            let length = stream.read_line(&mut request).unwrap();
            assert_ne!(length, 0, "the request ends within its headers: {request}");
        }

        let Self { status, body, .. } = self;
        let length = body.len();
        let headers = format!("connection: close\r\ncontent-length: {length}\r\n");
        write!(stream.get_mut(), "HTTP/1.1 {status} X\r\n{headers}\r\n{body}").unwrap();

        // The client may reset the connection once it has its answer.
        let _ = stream.read_to_string(&mut request);
        request
    }

    /// Runs a report that is to ask this server and then fail.
    fn fail_report(&self, settings: &str, flags: &[&str]) -> FailedReport {
        let config = file(settings);
        let mut report = gpuwarden(["report", "--config"]);
        report.arg(config.path()).args(flags);

        std::thread::scope(|scope| {
            let client = scope.spawn(|| stderr_of(&mut report, 1));
            let request = self.serve_once();
            FailedReport { request, error: client.join().unwrap() }
        })
    }
}

fn settings_with_credentials(url: &str, token_file: &Path) -> String {
    format!(
        "[fleet]\n\
         prometheus = '{url}'\n\
         bearer_token_file = {token_file:?}\n\
         tenant = 'lab'\n\
         selector = 'site=\"east\"'"
    )
}

/// The error of a report whose server gives this answer.
fn error_for_answer(status: u16, body: &'static str) -> String {
    let server = FakePrometheus::answering(status, body);
    server.fail_report("", &["--prometheus", &server.url()]).error
}

#[test]
fn the_configured_server_gets_the_token_tenant_and_selector() {
    let server = FakePrometheus::answering(401, "no such token");
    let token = file("secret\n");
    let settings = settings_with_credentials(&server.url(), token.path());

    let report = server.fail_report(&settings, &["--prometheus"]);
    assert_contains(&report.request, "POST /mimir/api/v1/query ");
    assert_contains(&report.request, ": Bearer secret\r");
    assert_contains(&report.request, "x-scope-orgid: lab\r");
    assert_contains(&report.request, "site%3D%22east");
    assert_contains(&report.error, "no such token");
}

#[test]
fn another_server_does_not_get_the_token() {
    let configured = FakePrometheus::answering(401, "no");
    let other = FakePrometheus::answering(401, "no");
    let token = file("secret\n");
    let settings = settings_with_credentials(&configured.url(), token.path());

    let report = other.fail_report(&settings, &["--prometheus", &other.url()]);
    assert!(!report.request.contains("secret"), "{}", report.request);
}

#[test]
fn a_partial_answer_is_an_error() {
    let partial = r#"{"data": {"result": []}, "warnings": ["store 2 is down"]}"#;
    assert_contains(&error_for_answer(200, partial), "partial: \"store 2 is down");
}

#[test]
fn an_answer_from_another_kind_of_server_is_an_error() {
    assert_contains(&error_for_answer(200, "<html>"), "is not Prometheus's");
}

#[test]
fn the_prometheus_flag_needs_a_url_when_none_is_configured() {
    let error = stderr_of(&mut gpuwarden(["report", "--config=/dev/null", "--prometheus"]), 2);
    assert_contains(&error, "needs a URL");
}
