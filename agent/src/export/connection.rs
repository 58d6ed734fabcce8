//! One client's connection, which tells its slot how far each request has come.
//!
//! hyper's own header time-out also runs between requests, so it would end Prometheus's kept-alive
//! connection before each scrape.

use std::cell::Cell;
use std::convert::Infallible;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use gpuwarden_schedulers::cgroup::Caller;
use hyper::Request;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::{TcpStream, UnixStream};

use super::access::Peer;
use super::routes::{Content, PROBES};
use super::slots::{Slot, Stage};
use super::{ListenerKind, Router, marks};

/// Also the most that a request's head may hold.
const BUFFER_BYTES: usize = 16 * 1024;

/// The first byte of a TLS handshake, and of no HTTP request.
const HANDSHAKE: u8 = 0x16;

thread_local! {
    static QUIET_UNTIL: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Plain HTTP is taken beside TLS, so that a probe need not know which is on.
pub(super) async fn serve_port(stream: TcpStream, site: Router, slot: Rc<Slot>) {
    let Some(acceptor) = site.access.policy().acceptor() else {
        return serve(stream, Peer::Plain, site, slot).await;
    };
    let mut first = [0];
    if stream.peek(&mut first).await.is_err() {
        return;
    }
    if first != [HANDSHAKE] {
        return serve(stream, Peer::Plain, site, slot).await;
    }
    match acceptor.accept(stream).await {
        Ok(stream) => {
            let chain = stream.get_ref().1.peer_certificates().unwrap_or_default().to_vec();
            serve(stream, Peer::Tls(chain), site, slot).await;
        }
        Err(error) if QUIET_UNTIL.get() < Some(Instant::now()) => {
            QUIET_UNTIL.set(Some(Instant::now() + Duration::from_mins(1)));
            tracing::warn!("a TLS handshake failed, and others within a minute go untold: {error}");
        }
        Err(error) => tracing::debug!("a TLS handshake failed: {error}"),
    }
}

pub(super) async fn serve_socket(
    mut stream: UnixStream,
    caller: Caller,
    site: Router,
    slot: Rc<Slot>,
) {
    if let ListenerKind::Jobs { marks, callers } = &site.door
        && marks::is_mark(&stream).await
    {
        let line = marks::read_line(&mut stream).await;
        slot.take_turn().await;
        let answer = marks.answer(&line, caller, callers).await;
        slot.enter(Stage::Sending);
        let _ = stream.write_all(answer.as_bytes()).await;
        return;
    }
    serve(stream, Peer::Local(caller), site, slot).await;
}

async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    peer: Peer,
    site: Router,
    slot: Rc<Slot>,
) {
    let answer = async |request: Request<Incoming>| {
        // The kubelet has the same address as the node's users, and must not wait for them.
        let is_probe = PROBES.contains(&request.uri().path());
        if !is_probe {
            slot.take_turn().await;
        }
        let reply = site.answer(request, &peer, slot.client).await;
        slot.enter(if is_probe { Stage::Resting } else { Stage::Sending });
        Ok::<_, Infallible>(reply.map(|content| WatchedBody { content, slot: slot.clone() }))
    };
    let stream = TokioIo::new(WatchedStream { stream, slot: slot.clone() });
    let mut builder = http1::Builder::new();
    builder.max_buf_size(BUFFER_BYTES).header_read_timeout(None).half_close(true);
    // An error here is the client's: it hung up, or does not speak HTTP.
    let _ = builder.serve_connection(stream, service_fn(&answer)).await;
}

/// Notices when hyper has taken the end of an answer.
struct WatchedBody {
    content: Content,
    slot: Rc<Slot>,
}

impl Body for WatchedBody {
    type Data = <Content as Body>::Data;
    type Error = <Content as Body>::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Self::Data>, Self::Error>>> {
        Pin::new(&mut self.content).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.content.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.content.size_hint()
    }
}

impl Drop for WatchedBody {
    fn drop(&mut self) {
        if self.slot.stage() == Stage::Sending {
            self.slot.enter(Stage::Flushing);
        }
    }
}

/// Notices the first byte of each request, the last of each answer, and a client that takes none.
struct WatchedStream<Stream> {
    stream: Stream,
    slot: Rc<Slot>,
}

impl<Stream: AsyncRead + Unpin> AsyncRead for WatchedStream<Stream> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let read = Pin::new(&mut self.stream).poll_read(context, buffer);
        if buffer.filled().len() > before && self.slot.stage() == Stage::Resting {
            self.slot.enter(Stage::Asking);
        }
        read
    }
}

impl<Stream: AsyncWrite + Unpin> AsyncWrite for WatchedStream<Stream> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write(context, bytes);
        self.slot.set_blocked(written.is_pending());
        written
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write_vectored(context, slices);
        self.slot.set_blocked(written.is_pending());
        written
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        let flushed = Pin::new(&mut self.stream).poll_flush(context);
        self.slot.set_blocked(flushed.is_pending());
        if flushed.is_ready() && self.slot.stage() == Stage::Flushing {
            self.slot.enter(Stage::Resting);
        }
        flushed
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
