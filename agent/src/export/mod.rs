//! Serves published snapshots. A request reads one and changes nothing.

mod catalogue;
mod connection;
mod exposition;
mod page;
mod process;
mod routes;
mod server;
pub(crate) mod status;

#[cfg(feature = "internals")]
pub(crate) use self::exposition::Format;
pub(crate) use self::page::{About, Board, Page};
pub(crate) use self::routes::STATUS_ROUTE;
pub(crate) use self::server::{Listener, bind, serve};
