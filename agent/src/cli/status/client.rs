//! Asks the agent on this node: through its control socket, or else its port.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use anyhow::{anyhow, bail, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::{Request, header};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};

use crate::cli::Place;
use crate::live::CONTROL_SOCKET;

const PATIENCE: Duration = Duration::from_secs(5);
const MAX_BODY_BYTES: usize = 64 << 20;

pub(super) fn get(place: &Place, route: &str) -> anyhow::Result<Bytes> {
    let config = place.load()?;
    let socket = config.state_dir().join(CONTROL_SOCKET);
    let mut address = config.server.listen;
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    // Whoever names one agent does not want an answer from another.
    let (by_socket, by_port) = match (&place.state_dir, place.listen) {
        (Some(_), None) => (true, false),
        (None, Some(_)) => (false, true),
        _ => (true, true),
    };

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut failures = Vec::new();
    if by_socket {
        match runtime.block_on(patiently(from_socket(&socket, route))) {
            Ok(body) => return Ok(body),
            Err(error) => failures.push(format!("{} ({error})", socket.display())),
        }
    }
    if by_port {
        match runtime.block_on(patiently(from_port(address, route))) {
            Ok(body) => return Ok(body),
            Err(error) => failures.push(format!("{address} ({error})")),
        }
    }
    bail!(
        "no agent answers at {}. Start one, or name it with --state-dir or --listen",
        failures.join(" or ")
    )
}

async fn patiently(asking: impl Future<Output = anyhow::Result<Bytes>>) -> anyhow::Result<Bytes> {
    tokio::time::timeout(PATIENCE, asking).await?
}

async fn from_socket(socket: &Path, route: &str) -> anyhow::Result<Bytes> {
    ask(UnixStream::connect(socket).await?, route).await
}

async fn from_port(address: SocketAddr, route: &str) -> anyhow::Result<Bytes> {
    ask(TcpStream::connect(address).await?, route).await
}

async fn ask(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    route: &str,
) -> anyhow::Result<Bytes> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let request =
        Request::get(route).header(header::HOST, "localhost").body(Empty::<Bytes>::new())?;
    let reply = sender.send_request(request).await?;
    ensure!(reply.status().is_success(), "{}", reply.status());
    let body = Limited::new(reply.into_body(), MAX_BODY_BYTES).collect().await;
    Ok(body.map_err(|error| anyhow!(error))?.to_bytes())
}
