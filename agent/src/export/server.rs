//! Listens, and gives each connection a slot and a task.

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
use super::slots::{Slot, Slots};
use super::{Router, connection};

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
pub(crate) async fn serve(listener: Listener, site: Router, limits: ServerSettings) {
    let slots = Slots::new(limits);
    loop {
        if let Err(error) = accept(&listener, &slots, site.clone()).await {
            tracing::debug!("cannot accept a connection: {error}");
            // Most likely the descriptors have run out, which is a cap too.
            slots.displace_one();
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        // Lets the newcomer be served, and the displaced one close, before the next is taken.
        tokio::task::yield_now().await;
    }
}

async fn accept(listener: &Listener, slots: &Rc<Slots>, site: Router) -> io::Result<()> {
    match listener {
        Listener::Tcp(listener) => {
            let (stream, address) = listener.accept().await?;
            let slot = slots.admit(Client::Address(address.ip())).await;
            spawn(slot.clone(), connection::serve_port(stream, site, slot));
        }
        Listener::Unix(listener) => {
            let (stream, _) = listener.accept().await?;
            let caller = Caller::of(stream.peer_cred()?)
                .ok_or_else(|| io::Error::other("the caller has no credentials"))?;
            let slot = slots.admit(Client::User(caller.uid)).await;
            spawn(slot.clone(), connection::serve_socket(stream, caller, site, slot));
        }
    }
    Ok(())
}

fn spawn(slot: Rc<Slot>, serving: impl Future<Output = ()> + 'static) {
    spawn_local(async move {
        tokio::select! {
            biased;
            () = slot.displaced() => {}
            () = slot.limit_time(serving) => {}
        }
        slot.release();
    });
}
