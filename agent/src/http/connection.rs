//! One client's connection, which reports to the connection limiter how far each request has come.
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
use super::connection_limits::{RequestStage, TrackedConnection};
use super::phase_marks;
use super::response::ResponseBody;
use super::router::{ListenerKind, Router};
use super::snapshot_routes::PROBE_ROUTES;

/// Also the most that a request's head may hold.
const BUFFER_BYTES: usize = 16 * 1024;

/// The first byte of a TLS handshake, and of no HTTP request.
const HANDSHAKE: u8 = 0x16;

thread_local! {
    static NEXT_HANDSHAKE_WARNING: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Plain HTTP is accepted as well as TLS, so that a probe need not know which is on.
pub(super) async fn serve_port(
    stream: TcpStream,
    router: Router,
    connection: Rc<TrackedConnection>,
) {
    let Some(acceptor) = router.access.policy().acceptor() else {
        return serve(stream, Peer::Plain, router, connection).await;
    };
    let mut first = [0];
    if stream.peek(&mut first).await.is_err() {
        return;
    }
    if first != [HANDSHAKE] {
        return serve(stream, Peer::Plain, router, connection).await;
    }
    match acceptor.accept(stream).await {
        Ok(stream) => {
            let chain = stream.get_ref().1.peer_certificates().unwrap_or_default().to_vec();
            serve(stream, Peer::Tls(chain), router, connection).await;
        }
        Err(error) if NEXT_HANDSHAKE_WARNING.get() < Some(Instant::now()) => {
            NEXT_HANDSHAKE_WARNING.set(Some(Instant::now() + Duration::from_mins(1)));
            tracing::warn!(
                "a TLS handshake failed (further failures within a minute are not logged): {error}"
            );
        }
        Err(error) => tracing::debug!("a TLS handshake failed: {error}"),
    }
}

pub(super) async fn serve_socket(
    mut stream: UnixStream,
    caller: Caller,
    router: Router,
    connection: Rc<TrackedConnection>,
) {
    if let ListenerKind::Jobs { marks, callers } = &router.listener_kind
        && phase_marks::is_mark(&stream).await
    {
        let line = phase_marks::read_line(&mut stream).await;
        connection.take_turn().await;
        let answer = marks.answer(&line, caller, callers).await;
        connection.enter(RequestStage::Sending);
        let _ = stream.write_all(answer.as_bytes()).await;
        return;
    }
    serve(stream, Peer::Local(caller), router, connection).await;
}

async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    peer: Peer,
    router: Router,
    connection: Rc<TrackedConnection>,
) {
    let respond = async |request: Request<Incoming>| {
        // The kubelet has the same address as the node's users, and must not wait for them.
        let is_probe = PROBE_ROUTES.contains(&request.uri().path());
        if !is_probe {
            connection.take_turn().await;
        }
        let response = router.respond(request, &peer, connection.client).await;
        connection.enter(if is_probe { RequestStage::KeptAlive } else { RequestStage::Sending });
        Ok::<_, Infallible>(
            response.map(|body| TrackedBody { body, connection: connection.clone() }),
        )
    };
    let stream = TokioIo::new(TrackedStream { stream, connection: connection.clone() });
    let mut builder = http1::Builder::new();
    builder.max_buf_size(BUFFER_BYTES).header_read_timeout(None).half_close(true);
    // An error here is the client's: it hung up, or does not speak HTTP.
    let _ = builder.serve_connection(stream, service_fn(&respond)).await;
}

/// Notices when hyper has taken the end of an answer.
struct TrackedBody {
    body: ResponseBody,
    connection: Rc<TrackedConnection>,
}

impl Body for TrackedBody {
    type Data = <ResponseBody as Body>::Data;
    type Error = <ResponseBody as Body>::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Self::Data>, Self::Error>>> {
        Pin::new(&mut self.body).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for TrackedBody {
    fn drop(&mut self) {
        if self.connection.stage() == RequestStage::Sending {
            self.connection.enter(RequestStage::Flushing);
        }
    }
}

/// Notices the first byte of each request, the last of each answer, and a client that takes none.
struct TrackedStream<Stream> {
    stream: Stream,
    connection: Rc<TrackedConnection>,
}

impl<Stream: AsyncRead + Unpin> AsyncRead for TrackedStream<Stream> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let read = Pin::new(&mut self.stream).poll_read(context, buffer);
        if buffer.filled().len() > before && self.connection.stage() == RequestStage::KeptAlive {
            self.connection.enter(RequestStage::ReadingRequest);
        }
        read
    }
}

impl<Stream: AsyncWrite + Unpin> AsyncWrite for TrackedStream<Stream> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write(context, bytes);
        self.connection.set_blocked(written.is_pending());
        written
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write_vectored(context, slices);
        self.connection.set_blocked(written.is_pending());
        written
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        let flushed = Pin::new(&mut self.stream).poll_flush(context);
        self.connection.set_blocked(flushed.is_pending());
        if flushed.is_ready() && self.connection.stage() == RequestStage::Flushing {
            self.connection.enter(RequestStage::KeptAlive);
        }
        flushed
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
