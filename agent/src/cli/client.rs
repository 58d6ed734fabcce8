//! Asks the agent on this node: through its control socket, or else its port.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use bytes::Bytes;
use gpuwarden_net::http::{exchange, success};
use gpuwarden_store::state_dir::CONTROL_SOCKET;
use hyper::{Method, Request, Response, StatusCode, header};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};

use super::Place;
use crate::daemon::PAUSE_PATIENCE;
use crate::http::ControlRequest;

pub(super) const PATIENCE: Duration = Duration::from_secs(5);

/// Longer than the agent's own limit, so that its reason is heard.
const LEDGER_TIMEOUT: Duration = Duration::from_secs(60);

type Answer = anyhow::Result<Response<Bytes>>;

pub(super) fn get(place: &Place, route: &str) -> anyhow::Result<Bytes> {
    let config = place.load()?;
    let socket = config.state_dir().join(CONTROL_SOCKET);
    let mut address = config.server.listen;
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    // Whoever names one agent does not want an answer from another.
    let (by_socket, by_port) = match (&place.home.state_dir, place.listen) {
        (Some(_), None) => (true, false),
        (None, Some(_)) => (false, true),
        _ => (true, true),
    };

    let runtime = gpuwarden_net::runtime()?;
    let mut failures = Vec::new();
    if by_socket {
        match runtime.block_on(patiently(from_socket(&socket, route))) {
            Ok(body) => return Ok(body),
            Err(error) => failures.push(format!("{} ({error})", socket.display())),
        }
    }
    if by_port {
        let asking = async { tokio::time::timeout(PATIENCE, from_port(address, route)).await? };
        match runtime.block_on(asking) {
            Ok(reply) if needs_credentials(&reply) => {
                return success(reply).with_context(|| {
                    format!(
                        "the agent at {address} needs TLS or credentials. Run this as the agent's user without --listen, or use `gpuwarden top https://USER:PASSWORD@HOST:PORT`"
                    )
                });
            }
            Ok(reply) => match success(reply) {
                Ok(body) => return Ok(body),
                Err(error) => failures.push(format!("{address} ({error})")),
            },
            Err(error) => failures.push(format!("{address} ({error})")),
        }
    }
    bail!(
        "no agent answers at {}. Start one, or name it with --state-dir or --listen. An agent that cannot write its state folder answers only on its port",
        failures.join(" or ")
    )
}

/// Plain HTTP to a port with TLS is a bad request.
fn needs_credentials(reply: &Response<Bytes>) -> bool {
    matches!(
        reply.status(),
        StatusCode::BAD_REQUEST | StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN
    )
}

/// Asks the job socket for rows of the ledger. It may have to wait for the user's other requests.
pub(super) fn get_rows(socket: &Path, route: &str) -> anyhow::Result<Bytes> {
    let asking = async { tokio::time::timeout(LEDGER_TIMEOUT, from_socket(socket, route)).await? };
    let reply = gpuwarden_net::runtime()?.block_on(asking).with_context(|| {
        format!("no agent answers at {}, and only its user can read the database", socket.display())
    })?;
    success(reply).context("the agent gives no report")
}

pub(super) fn get_from(socket: &Path, route: &str) -> anyhow::Result<Bytes> {
    gpuwarden_net::runtime()?.block_on(patiently(from_socket(socket, route)))
}

/// Gives an order, which only the control socket takes, and returns what the agent says.
pub(super) fn order(state_dir: &Path, order: ControlRequest) -> anyhow::Result<String> {
    let socket = state_dir.join(CONTROL_SOCKET);
    let asking = async {
        let stream = UnixStream::connect(&socket).await?;
        tokio::time::timeout(PAUSE_PATIENCE + PATIENCE, ask(stream, Method::POST, &order.route()))
            .await?
    };
    let runtime = gpuwarden_net::runtime()?;
    let reply = runtime.block_on(asking).map_err(|error| {
        anyhow!(
            "no agent answers at {} ({error}). Run this as the agent's user, with its --state-dir",
            socket.display()
        )
    })?;
    let text = String::from_utf8_lossy(reply.body()).into_owned();
    ensure!(reply.status().is_success(), text);
    Ok(text)
}

async fn patiently(asking: impl Future<Output = Answer>) -> anyhow::Result<Bytes> {
    success(tokio::time::timeout(PATIENCE, asking).await??)
}

async fn from_socket(socket: &Path, route: &str) -> Answer {
    ask(UnixStream::connect(socket).await?, Method::GET, route).await
}

async fn from_port(address: SocketAddr, route: &str) -> Answer {
    ask(TcpStream::connect(address).await?, Method::GET, route).await
}

async fn ask(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    method: Method,
    route: &str,
) -> Answer {
    let request = Request::builder().method(method).uri(route).header(header::HOST, "localhost");
    exchange(stream, request, Bytes::new()).await
}
