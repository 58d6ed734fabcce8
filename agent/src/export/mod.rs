//! Serves published snapshots. A request to the port reads one and changes nothing.

mod access;
mod annex;
mod archive;
mod callers;
mod catalogue;
mod client;
mod connection;
mod control;
mod exposition;
mod history;
mod marks;
mod page;
mod pieces;
mod privacy;
mod process;
mod routes;
mod server;
mod slots;
pub(crate) mod status;
pub(crate) mod traces;
mod workers;

pub(crate) use self::access::Access;
pub(crate) use self::annex::ExtraExporter;
pub(crate) use self::archive::{LedgerApi, LedgerPage, SAVE_ROUTE};
pub(crate) use self::callers::Callers;
pub(crate) use self::control::{ControlReply, ControlRequest};
pub use self::exposition::ExpositionFormat;
pub(crate) use self::marks::{PhaseMarks, phase_name};
pub(crate) use self::page::SharedSnapshot;
pub use self::page::{BuildInfo, PublishedSnapshot};
pub(crate) use self::routes::{ListenerKind, Router, STATUS_ROUTE};
pub(crate) use self::server::{Listener, bind, serve};
