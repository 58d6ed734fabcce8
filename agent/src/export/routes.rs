//! What each request is answered with.

use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use gpuwarden_schedulers::cgroup::Caller;
use http_body_util::{Either, Full, StreamBody};
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};

use super::access::{Access, Peer, Refusal};
use super::archive::{self, LEDGER_ROUTE, LedgerApi, SAVE_ROUTE};
use super::client::Client;
use super::control::{ControlRequest, ControlSender};
use super::exposition::ExpositionFormat;
use super::page::compress;
use super::pieces::{self, Frames};
use super::privacy::{Audience, Scope};
use super::workers::Workers;
use super::{
    Callers, ExtraExporter, PhaseMarks, PublishedSnapshot, SharedSnapshot, history, traces,
};

pub(crate) const STATUS_ROUTE: &str = "/api/v1/status";
const JOBS_ROUTE: &str = "/api/v1/jobs/";

/// The kubelet has no credentials.
pub(super) const PROBES: [&str; 2] = ["/healthz", "/readyz"];

const JSON: &str = "application/json";

pub(super) type Content = Either<Full<Bytes>, StreamBody<Frames>>;
type Reply = Response<Content>;

/// What one listener serves.
#[derive(Clone)]
pub(crate) struct Router {
    board: SharedSnapshot,
    pub(super) access: Access,
    archive: Rc<LedgerApi>,
    /// They make the answers of `history` and `traces`.
    sample_readers: Rc<Workers>,
    pub(super) door: ListenerKind,
    annex: Option<Rc<dyn ExtraExporter>>,
}

#[derive(Clone)]
pub(crate) enum ListenerKind {
    Port,
    Control(ControlSender),
    /// It shows each user their own jobs, and nothing else.
    Jobs {
        marks: Rc<PhaseMarks>,
        callers: Rc<Callers>,
    },
}

impl Router {
    pub(crate) fn of_port(
        board: SharedSnapshot,
        access: Access,
        archive: Rc<LedgerApi>,
        annex: Option<Rc<dyn ExtraExporter>>,
    ) -> Self {
        let sample_readers = Rc::new(Workers::new(1));
        Self { board, access, archive, sample_readers, door: ListenerKind::Port, annex }
    }

    /// The web config does not apply to a socket, whose callers the kernel names.
    pub(crate) fn of_socket(&self, door: ListenerKind) -> Self {
        Self { access: Access::default(), door, ..self.clone() }
    }

    pub(super) async fn answer<Body>(
        &self,
        request: Request<Body>,
        peer: &Peer,
        client: Client,
    ) -> Reply {
        let policy = self.access.policy();
        let path = request.uri().path();
        let is_fixed = self.annex.as_ref().is_some_and(|annex| annex.fixed(path).is_some());
        let mut reply = match (&self.door, peer) {
            (ListenerKind::Control(orders), _) => self.control(&request, orders, client).await,
            (ListenerKind::Jobs { callers, .. }, Peer::Local(caller)) => {
                self.own_jobs(&request, *caller, callers).await
            }
            (ListenerKind::Jobs { .. }, Peer::Plain | Peer::Tls(_)) => no_route_on_job_socket(),
            (ListenerKind::Port, _) if is_fixed || PROBES.contains(&path) => {
                self.read(&request, Audience::Anonymous, client).await
            }
            (ListenerKind::Port, _) => match policy.admit(peer, client, request.headers()).await {
                Ok(audience) => self.read(&request, audience, client).await,
                Err(refusal) => refuse(refusal),
            },
        };
        reply.headers_mut().extend(policy.headers.clone());
        reply
    }

    async fn control<Body>(
        &self,
        request: &Request<Body>,
        orders: &ControlSender,
        client: Client,
    ) -> Reply {
        if let Some(order) = ControlRequest::of(request) {
            return match order.give(orders).await {
                Ok(done) => plain(StatusCode::OK, done),
                Err(reason) => plain(StatusCode::CONFLICT, reason),
            };
        }
        if request.uri().path() == SAVE_ROUTE {
            self.archive.save().await;
            let answer = match self.board.load().snapshot.sources.workers.states.get("store") {
                Some(Err(reason)) => {
                    format!("The agent has newer rows that it could not save: {reason}.")
                }
                Some(Ok(())) | None => "ok\n".into(),
            };
            return plain(StatusCode::OK, answer);
        }
        self.read(request, Audience::Trusted, client).await
    }

    async fn own_jobs<Body>(
        &self,
        request: &Request<Body>,
        caller: Caller,
        callers: &Callers,
    ) -> Reply {
        let job_id = self.job_id(request);
        if job_id.is_none() && !(is_get(request) && request.uri().path() == LEDGER_ROUTE) {
            return no_route_on_job_socket();
        }
        let scope = match callers.standpoint(caller).await {
            Ok(standpoint) => Scope::of_caller(caller.uid, standpoint),
            Err(error) => {
                let reason = format!("cannot look up your process: {error}\n");
                return plain(StatusCode::SERVICE_UNAVAILABLE, reason);
            }
        };
        let client = Client::User(caller.uid);
        let query = request.uri().query().unwrap_or_default();
        match (scope, job_id) {
            (Err(reason), _) => plain(StatusCode::FORBIDDEN, reason),
            (Ok(scope), Some(id)) => json(self.archive.job(id, scope, client).await),
            (Ok(scope), None) => json(self.archive.sheet(query, scope, client).await),
        }
    }

    /// The routes that the port and the control socket have in common.
    async fn read<Body>(
        &self,
        request: &Request<Body>,
        audience: Audience,
        client: Client,
    ) -> Reply {
        let page = self.board.load_full().seen_by(audience);
        let Some(id) = self.job_id(request) else {
            return respond(request, page, self.annex.as_deref(), &self.sample_readers, client);
        };
        let scope = Scope::of_audience(audience, &page, &id);
        drop(page);
        match scope {
            Ok(scope) => json(self.archive.job(id, scope, client).await),
            Err(reason) => plain(StatusCode::FORBIDDEN, reason),
        }
    }

    /// Of a request for `/api/v1/jobs/ID`.
    fn job_id<Body>(&self, request: &Request<Body>) -> Option<String> {
        if !is_get(request) || self.annex.as_deref().is_some_and(ExtraExporter::stands_alone) {
            return None;
        }
        request.uri().path().strip_prefix(JOBS_ROUTE).map(archive::decode)
    }
}

fn is_get<Body>(request: &Request<Body>) -> bool {
    matches!(*request.method(), Method::GET | Method::HEAD)
}

fn no_route_on_job_socket() -> Reply {
    plain(StatusCode::NOT_FOUND, "this socket serves /api/v1/ledger and /api/v1/jobs/ID\n")
}

fn json(answer: Result<impl Into<Bytes>, (StatusCode, String)>) -> Reply {
    answer.map_or_else(|(status, reason)| plain(status, reason), |body| content(JSON, body.into()))
}

/// The connection is closed, so that the client's next one shows a renewed certificate.
fn refuse((status, reason): Refusal) -> Reply {
    let reply = with(plain(status, reason), header::CONNECTION, "close");
    match status {
        StatusCode::UNAUTHORIZED => {
            with(reply, header::WWW_AUTHENTICATE, "Basic realm=\"gpuwarden\"")
        }
        _ => reply,
    }
}

fn respond<Body>(
    request: &Request<Body>,
    page: Arc<PublishedSnapshot>,
    annex: Option<&dyn ExtraExporter>,
    sample_readers: &Rc<Workers>,
    client: Client,
) -> Reply {
    if !is_get(request) {
        let reply = plain(StatusCode::METHOD_NOT_ALLOWED, "this port only reads\n");
        return with(reply, header::ALLOW, "GET, HEAD");
    }
    if page.is_stale() {
        return plain(StatusCode::SERVICE_UNAVAILABLE, "the engine has stopped\n");
    }
    if let Some((kind, text)) = annex.and_then(|own| own.fixed(request.uri().path())) {
        return content(kind, text.into());
    }
    match request.uri().path() {
        "/metrics" => metrics(request.headers(), &page, annex),
        _ if annex.is_some_and(ExtraExporter::stands_alone) => {
            plain(StatusCode::NOT_FOUND, "not found\n")
        }
        "/" => content("text/html; charset=utf-8", include_str!("node.html").into()),
        "/healthz" => plain(StatusCode::OK, "ok\n"),
        "/readyz" if page.ready => plain(StatusCode::OK, "ok\n"),
        "/readyz" => plain(StatusCode::SERVICE_UNAVAILABLE, "waiting for the driver to answer\n"),
        STATUS_ROUTE => content(JSON, page.status()),
        "/api/v1/incidents" => {
            let newest_first: Vec<_> = page.snapshot.cordon.incidents.iter().rev().collect();
            content(JSON, serde_json::to_vec(&newest_first).expect("every key is a string").into())
        }
        route @ (traces::ROUTE | "/api/v1/history") => {
            let make = if route == traces::ROUTE { traces::answer } else { history::answer };
            match make(&page.snapshot, request.uri().query().unwrap_or_default()) {
                Ok(answer) => {
                    let frames = pieces::frames(answer, sample_readers.clone(), client);
                    let reply = Response::new(Either::Right(StreamBody::new(frames)));
                    with(reply, header::CONTENT_TYPE, JSON)
                }
                Err((status, reason)) => plain(status, reason),
            }
        }
        _ => plain(
            StatusCode::NOT_FOUND,
            "gpuwarden serves /, /metrics, /healthz, /readyz, and status, incidents, history, traces and jobs/ID under /api/v1/\n",
        ),
    }
}

fn metrics(
    headers: &HeaderMap,
    page: &Arc<PublishedSnapshot>,
    annex: Option<&dyn ExtraExporter>,
) -> Reply {
    let accepts = |kind| quality(headers, header::ACCEPT, kind);
    let open_metrics = accepts("application/openmetrics-text");
    let prefers_open_metrics = open_metrics > 0.0 && open_metrics >= accepts("text/plain");
    let format = if prefers_open_metrics {
        ExpositionFormat::OpenMetrics
    } else {
        ExpositionFormat::Classic
    };
    let gzip = quality(headers, header::ACCEPT_ENCODING, "gzip") > 0.0;

    let reply = match annex {
        None => content(format.content_type(), page.metrics(format, gzip)),
        // OpenMetrics has no counter whose name does not end in `_total`.
        Some(annex) => {
            let ours =
                (!annex.stands_alone()).then(|| page.metrics(ExpositionFormat::Classic, false));
            let text = [&ours.unwrap_or_default(), annex.metrics(page).as_bytes()].concat();
            content(
                ExpositionFormat::Classic.content_type(),
                if gzip { compress(&text) } else { text }.into(),
            )
        }
    };
    let reply = with(reply, header::VARY, "Accept, Accept-Encoding");
    if gzip { with(reply, header::CONTENT_ENCODING, "gzip") } else { reply }
}

/// The highest `q` with which a header lists `choice`, or 0 if it does not.
fn quality(headers: &HeaderMap, name: HeaderName, choice: &str) -> f32 {
    let items = headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    let weigh = |item: &str| {
        let mut parts = item.split(';').map(str::trim);
        parts.next().filter(|named| named.eq_ignore_ascii_case(choice))?;
        Some(parts.find_map(|part| part.strip_prefix("q=")?.parse().ok()).unwrap_or(1.0))
    };
    items.flat_map(|value| value.split(',')).filter_map(weigh).fold(0.0, f32::max)
}

fn plain(status: StatusCode, text: impl Into<Bytes>) -> Reply {
    let mut reply = content("text/plain; charset=utf-8", text.into());
    *reply.status_mut() = status;
    reply
}

fn content(kind: &'static str, body: Bytes) -> Reply {
    with(Response::new(Either::Left(body.into())), header::CONTENT_TYPE, kind)
}

fn with(mut reply: Reply, name: HeaderName, value: &'static str) -> Reply {
    reply.headers_mut().insert(name, HeaderValue::from_static(value));
    reply
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::export::BuildInfo;
    use gpuwarden_engine::Engine;

    fn status(path: &str, ready: bool, age: Duration) -> u16 {
        let about = Arc::<BuildInfo>::default();
        let mut page = PublishedSnapshot::new(
            about,
            Engine::new(Default::default()).step(Duration::ZERO),
            ready,
        );
        page.published_at -= age;
        let request = Request::get(path).body(()).unwrap();
        let page = Arc::new(page).seen_by(Audience::Anonymous);
        respond(&request, page, None, &Workers::new(1).into(), Client::User(0)).status().as_u16()
    }

    #[test]
    fn only_readiness_waits_for_the_driver() {
        let statuses =
            ["/readyz", "/healthz", "/metrics"].map(|path| status(path, false, Duration::ZERO));
        assert_eq!(statuses, [503, 200, 200]);
    }

    #[test]
    fn a_stuck_engine_serves_no_frozen_values() {
        let statuses =
            ["/healthz", "/metrics"].map(|path| status(path, true, Duration::from_secs(30)));
        assert_eq!(statuses, [503, 503]);
    }
}
