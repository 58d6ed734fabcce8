//! Listens, and serves each connection in a task of its own.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use gpuwarden_config::ServerSettings;
use gpuwarden_schedulers::cgroup::Caller;
use nix::errno::Errno;
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, UnixListener};
use tokio::task::spawn_local;

use super::client::Client;
use super::connection::{serve_port, serve_socket};
use super::connection_limits::{ConnectionLimiter, TrackedConnection};
use super::router::Router;

/// The kernel doubles it. By itself it would keep 4 MiB for each client that stops reading.
const SEND_BUFFER_BYTES: usize = 128 * 1024;

pub(crate) enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener),
}

/// `[::]` takes IPv4 as well, and IPv4 alone on a host without IPv6.
pub(crate) fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let lacks_ipv6 = |error: &io::Error| {
        let errno = error.raw_os_error().map(Errno::from_raw);
        matches!(errno, Some(Errno::EAFNOSUPPORT | Errno::EADDRNOTAVAIL))
    };
    match bind_exactly(address) {
        Err(error) if address.ip() == Ipv6Addr::UNSPECIFIED && lacks_ipv6(&error) => {
            bind_exactly((Ipv4Addr::UNSPECIFIED, address.port()).into())
        }
        bound => bound,
    }
}

fn bind_exactly(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_tcp_nodelay(true)?;
    socket.set_send_buffer_size(SEND_BUFFER_BYTES)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(1024)?;
    TcpListener::from_std(socket.into())
}

/// Never returns. Must run inside a `LocalSet`.
pub(crate) async fn serve(listener: Listener, router: Router, limits: ServerSettings) {
    let limiter = ConnectionLimiter::new(limits);
    loop {
        if let Err(error) = accept(&listener, &limiter, router.clone()).await {
            tracing::debug!("cannot accept a connection: {error}");
            // Most likely the file descriptors have run out, so one is freed.
            limiter.evict_one();
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        // Lets the newcomer be served, and the evicted one close, before the next is taken.
        tokio::task::yield_now().await;
    }
}

async fn accept(
    listener: &Listener,
    limiter: &Rc<ConnectionLimiter>,
    router: Router,
) -> io::Result<()> {
    match listener {
        Listener::Tcp(listener) => {
            let (stream, address) = listener.accept().await?;
            let connection = limiter.admit(Client::Address(address.ip())).await;
            spawn(connection.clone(), serve_port(stream, router, connection));
        }
        Listener::Unix(listener) => {
            let (stream, _) = listener.accept().await?;
            let caller = Caller::of(stream.peer_cred()?)
                .ok_or_else(|| io::Error::other("the caller has no credentials"))?;
            let connection = limiter.admit(Client::User(caller.uid)).await;
            spawn(connection.clone(), serve_socket(stream, caller, router, connection));
        }
    }
    Ok(())
}

fn spawn(connection: Rc<TrackedConnection>, serving: impl Future<Output = ()> + 'static) {
    spawn_local(async move {
        tokio::select! {
            biased;
            () = connection.evicted() => {}
            () = connection.limit_time(serving) => {}
        }
        connection.release();
    });
}
