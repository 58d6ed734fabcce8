//! TLS, client certificates and passwords.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use gpuwarden_harness::{
    Agent, CertificateAndKey, CertificateAuthority, FakeNode, HttpClient, get, wait_until,
};

use crate::{BINARY, assert_contains, finish, gpuwarden, start};

const SETTING: &str = "server.web_config = 'web.yml'";
const TLS: &str = "tls_server_config:\n  cert_file: tls.crt\n  key_file: tls.key\n";
const CLIENTS: &str = "  client_auth_type: RequireAndVerifyClientCert\n  client_ca_file: ca.crt\n";

/// Writes the certificates and the key that `TLS` and `CLIENTS` name.
fn write_certificates(node: &FakeNode) -> CertificateAuthority {
    let authority = CertificateAuthority::new("ours");
    let server = authority.issue("127.0.0.1");
    node.write("tls.crt", &server.certificate);
    node.write("tls.key", &server.key);
    node.write("ca.crt", &authority.certificate());
    authority
}

/// An agent with a web config, and the authority that issued its certificate.
struct Server {
    agent: Agent,
    authority: CertificateAuthority,
    node: FakeNode,
}

impl Server {
    fn start(web_config: &str, settings: &str) -> Self {
        let node = FakeNode::new(1);
        let authority = write_certificates(&node);
        node.write("web.yml", web_config);
        let agent = start(&node, &format!("{SETTING}\n{settings}"));
        Self { agent, authority, node }
    }

    /// It lets in clients with one of three names.
    fn with_allowed_names() -> Self {
        let names = "  client_allowed_sans: [prometheus.lab, 192.0.2.1, 'spiffe://lab/thanos']\n";
        Self::start(&format!("{TLS}{CLIENTS}{names}"), "")
    }

    fn with_password(password: &str) -> Self {
        Self::start(&password_config(password), "")
    }

    fn tls_client(&self, identity: Option<&CertificateAndKey>) -> HttpClient {
        HttpClient::tls(self.agent.address, &self.authority, identity)
    }

    /// The status of a scrape with credentials such as `user:password`.
    fn status_with_credentials(&self, credentials: &str) -> u16 {
        let header = format!("Basic {}", BASE64_STANDARD.encode(credentials));
        get(self.agent.address, "/metrics", &[("Authorization", &header)]).unwrap().status
    }
}

fn password_config(password: &str) -> String {
    let headers = "http_server_config:\n  http2: false\n  headers: {X-Frame-Options: deny}";
    format!("{headers}\nbasic_auth_users:\n  ann: {}\n", bcrypt::hash(password, 4).unwrap())
}

/// The HTTP status of the answer, or `None` if the handshake fails.
fn status(client: &HttpClient, path: &str) -> Option<u16> {
    client.get(path, &[]).ok().map(|reply| reply.status)
}

#[test]
fn only_a_client_with_an_allowed_name_reads() {
    let server = Server::with_allowed_names();
    for (name, expected) in [
        ("prometheus.lab", 200),
        ("192.0.2.1", 200),
        ("spiffe://lab/thanos", 200),
        ("other.lab", 403),
        ("*.lab", 403),
    ] {
        let client = server.tls_client(Some(&server.authority.issue(name)));
        assert_eq!(status(&client, "/metrics"), Some(expected), "{name}");
    }
}

#[test]
fn a_certificate_of_another_authority_with_the_same_name_fails_the_handshake() {
    let server = Server::with_allowed_names();
    let forged = CertificateAuthority::new("ours").issue("prometheus.lab");
    assert_eq!(status(&server.tls_client(Some(&forged)), "/metrics"), None);
}

#[test]
fn a_client_with_no_certificate_reaches_only_the_probes() {
    let server = Server::with_allowed_names();
    let anonymous = server.tls_client(None);
    assert_eq!(status(&anonymous, "/metrics"), Some(403));

    for (path, over_tls, over_plain_http) in [
        ("/healthz", 200, 200),
        ("/readyz", 200, 200),
        ("/api/v1/status", 403, 400),
        ("/healthz/../metrics", 403, 400),
    ] {
        assert_eq!(status(&anonymous, path), Some(over_tls), "{path}");
        assert_eq!(server.agent.get(path).status, over_plain_http, "{path}");
    }
}

#[test]
fn with_tls_the_status_command_works_by_the_socket_and_not_by_the_port() {
    let server = Server::with_allowed_names();
    let (by_socket, _) = finish(&mut server.node.command(BINARY, "status"), 0);
    assert_contains(&by_socket, "H100");

    let address = server.agent.address.to_string();
    let (_, error) = finish(&mut gpuwarden(["status", "--listen", &address]), 1);
    assert_contains(&error, "use HTTPS");
}

#[test]
fn certificates_rotate_and_half_a_rotation_changes_nothing() {
    let server = Server::start(&format!("{TLS}{CLIENTS}"), "");
    let old_authority = &server.authority;
    let new_authority = CertificateAuthority::new("next");
    let new_identity = new_authority.issue("127.0.0.1");
    let prometheus = old_authority.issue("prometheus");
    let connect_trusting = |authority| {
        status(&HttpClient::tls(server.agent.address, authority, Some(&prometheus)), "/metrics")
    };
    let kept_alive = server.tls_client(Some(&prometheus));

    // Until the new certificate's key is there too, the old pair is served.
    server.node.write("tls.crt", &new_identity.certificate);
    wait_until("the key is missed", || {
        assert_eq!(connect_trusting(old_authority), Some(200));
        server.agent.stderr().contains("key: must be the certificate's")
    });
    assert_eq!(status(&kept_alive, "/metrics"), Some(200));

    // New connections get the new pair, and the open one goes on.
    server.node.write("tls.key", &new_identity.key);
    wait_until("the new certificate is served", || connect_trusting(&new_authority) == Some(200));
    assert_eq!(connect_trusting(old_authority), None);
    assert_eq!(status(&kept_alive, "/metrics"), Some(200));

    // A new authority for clients applies to the open connection too.
    server.node.write("ca.crt", &new_authority.certificate());
    wait_until("the open connection is refused", || status(&kept_alive, "/metrics") == Some(403));
}

#[test]
fn only_the_right_user_and_password_open_the_port() {
    let server = Server::with_password("se:cret");
    // The right pair comes twice, so that a remembered success is tried too.
    for credentials in ["ann:se:cret", "ann:se:cret"] {
        assert_eq!(server.status_with_credentials(credentials), 200);
    }
    for credentials in ["ann:se", "bob:se:cret", "ann", ":"] {
        assert_eq!(server.status_with_credentials(credentials), 401, "{credentials}");
    }
}

#[test]
fn a_refusal_asks_for_a_password_and_has_the_configured_headers() {
    let server = Server::with_password("secret");
    let refusal = server.agent.get("/metrics");
    assert_eq!(refusal.headers["www-authenticate"], "Basic realm=\"gpuwarden\"");
    assert_eq!(refusal.headers["x-frame-options"], "deny");
}

#[test]
fn a_password_opens_the_port_until_it_is_changed() {
    let server = Server::with_password("old");
    assert_eq!(server.status_with_credentials("ann:old"), 200);

    // A file that is still being written does not open the port to everyone.
    server.node.write("web.yml", "# Managed by a tool that has got no further\n");
    wait_until("the empty file is seen", || {
        assert_eq!(server.agent.get("/metrics").status, 401);
        server.agent.stderr().contains("the file is empty")
    });

    server.node.write("web.yml", &password_config("new"));
    wait_until("the old password fails", || server.status_with_credentials("ann:old") == 401);
    assert_eq!(server.status_with_credentials("ann:new"), 200);
}

#[test]
fn the_rate_limit_spares_the_probes() {
    let server = Server::start("rate_limit: {interval: 1h, burst: 2}", "");
    let paths = ["/metrics", "/metrics", "/metrics", "/healthz"];
    assert_eq!(paths.map(|path| server.agent.get(path).status), [200, 200, 429, 200]);
}

#[test]
fn a_handshake_that_stalls_is_cut_off() {
    let server = Server::start(TLS, "server.header_timeout = '1s'");
    let start_of_a_tls_record = [0x16, 3, 1];
    for sent in [&[][..], &start_of_a_tls_record] {
        let mut stream = TcpStream::connect(server.agent.address).unwrap();
        stream.set_read_timeout(Some(Duration::from_mins(1))).unwrap();
        stream.write_all(sent).unwrap();
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    }
}

fn config_check(node: &FakeNode, web_config: &str) -> Command {
    node.write("web.yml", web_config);
    let mut command = gpuwarden(["config", "check"]);
    command.arg(node.configure(SETTING));
    command
}

#[test]
fn a_bad_web_config_is_refused_with_line_and_key() {
    let node = FakeNode::new(0);
    let key = write_certificates(&node).issue("inline").key;

    for (text, expected) in [
        (format!("{TLS}  keyfile: x"), "web.yml:4: unknown field `keyfile`"),
        (TLS.replace("tls.key", "none.key"), "web.yml:3: key: cannot read"),
        (TLS.replace("tls.crt", "tls.key"), "web.yml:2: cert: holds no whole certificate"),
        (TLS.replace("key_file: tls.key", &format!("key: {key:?}")), ":3: key: must be the"),
        (format!("{TLS}  client_ca_file: ca.crt"), "client_auth_type: must be"),
        (format!("{TLS}  client_auth_type: RequireAnyClientCert"), ":4: client_auth_type"),
        (format!("{TLS}  max_version: TLS11"), "leaves no suite"),
        (format!("{TLS}  curve_preferences: [CurveP521]"), ":4: curve_preferences: needs"),
        (format!("tls_server_config:\n{CLIENTS}"), "needs cert_file or cert"),
        ("\nbasic_auth_users: {ann: plain}".into(), ":2: basic_auth_users: ann needs a bcrypt"),
        ("http_server_config:\n  headers: {Server: x}".into(), ":2: headers: Server is none of"),
    ] {
        let (_, error) = finish(&mut config_check(&node, &text), 2);
        assert_contains(&error, expected);
    }
}

#[test]
fn the_agent_does_not_start_with_a_bad_web_config() {
    let node = FakeNode::new(0);
    node.write("web.yml", "http_server_config:\n  headers: {Server: x}");
    let (_, error) = finish(&mut node.run(BINARY, SETTING), 2);
    assert_contains(&error, "Server is none of");
}

#[test]
fn a_web_config_with_empty_sections_or_saved_on_windows_is_accepted() {
    let node = FakeNode::new(0);
    write_certificates(&node);
    let suites = concat!(
        "  max_version: TLS12\n",
        "  cipher_suites:\n",
        "  - TLS_RSA_WITH_AES_128_CBC_SHA\n",
        "  - TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256\n"
    );
    let from_windows = format!("\u{feff}{TLS}{suites}basic_auth_users:\n").replace('\n', "\r\n");
    for text in ["{}", "tls_server_config:\n", &from_windows] {
        finish(&mut config_check(&node, text), 0);
    }
}
