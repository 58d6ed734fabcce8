//! A plain HTTP client for loopback.

use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

/// What Prometheus sends with a scrape.
pub const PROMETHEUS_HEADERS: &[(&str, &str)] = &[
    (
        "Accept",
        "application/openmetrics-text;version=1.0.0,text/plain;version=0.0.4;q=0.5,*/*;q=0.1",
    ),
    ("Accept-Encoding", "gzip"),
];

pub struct Reply {
    pub status: u16,
    pub headers: ureq::http::HeaderMap,
    pub body: Vec<u8>,
}

impl Reply {
    pub fn text(&self) -> &str {
        std::str::from_utf8(&self.body).unwrap()
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body).unwrap()
    }
}

pub fn get(
    address: SocketAddr,
    path: &str,
    headers: &[(&str, &str)],
) -> Result<Reply, ureq::Error> {
    let config = ureq::Agent::config_builder().proxy(None).http_status_as_error(false);
    let client = config.timeout_global(Some(Duration::from_secs(30))).build().new_agent();
    let request = client.get(format!("http://{address}{path}"));
    let request =
        headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
    let (head, mut body) = request.call()?.into_parts();
    Ok(Reply { status: head.status.as_u16(), headers: head.headers, body: body.read_to_vec()? })
}

/// For programs that cannot pick a port of their own and tell us.
pub fn free_address() -> SocketAddr {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap()
}
