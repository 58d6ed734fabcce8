//! The types of responses and of HTTP errors, and helpers that build them.

use bytes::Bytes;
use http_body_util::{Either, Full, StreamBody};
use hyper::StatusCode;
use hyper::header::{CONTENT_TYPE, HeaderName, HeaderValue};

use super::streaming::Frames;

const JSON: &str = "application/json";

pub(super) type ResponseBody = Either<Full<Bytes>, StreamBody<Frames>>;
pub(super) type Response = hyper::Response<ResponseBody>;

/// A request that is refused or has failed, with the line that tells the client why.
#[derive(Debug, thiserror::Error)]
#[error("{reason}")]
pub(super) struct Rejection {
    pub(super) status: StatusCode,
    reason: String,
}

impl Rejection {
    pub(super) fn new(status: StatusCode, reason: impl Into<String>) -> Self {
        Self { status, reason: reason.into() }
    }

    pub(super) fn bad_request(reason: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, reason)
    }

    pub(super) fn forbidden(reason: impl Into<String>) -> Self {
        Self::new(StatusCode::FORBIDDEN, reason)
    }

    pub(super) fn not_found(reason: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, reason)
    }

    pub(super) fn unavailable(reason: impl Into<String>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, reason)
    }

    pub(super) fn into_response(self) -> Response {
        plain_text(self.status, self.reason + "\n")
    }
}

pub(super) fn plain_text(status: StatusCode, text: impl Into<Bytes>) -> Response {
    let mut response = content("text/plain; charset=utf-8", text);
    *response.status_mut() = status;
    response
}

pub(super) fn json(body: impl Into<Bytes>) -> Response {
    content(JSON, body)
}

pub(super) fn streamed_json(frames: Frames) -> Response {
    with_header(Response::new(Either::Right(StreamBody::new(frames))), CONTENT_TYPE, JSON)
}

pub(super) fn content(content_type: &'static str, body: impl Into<Bytes>) -> Response {
    with_header(Response::new(Either::Left(Full::new(body.into()))), CONTENT_TYPE, content_type)
}

pub(super) fn with_header(
    mut response: Response,
    name: HeaderName,
    value: &'static str,
) -> Response {
    response.headers_mut().insert(name, HeaderValue::from_static(value));
    response
}
