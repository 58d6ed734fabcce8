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
pub(crate) use self::annex::Annex;
pub(crate) use self::archive::{Archive, SAVE_ROUTE, Sheet};
pub(crate) use self::callers::Callers;
pub(crate) use self::control::{Order, Outcome};
pub use self::exposition::Format;
pub(crate) use self::marks::{Marks, phase_name};
pub(crate) use self::page::Board;
pub use self::page::{About, Page};
pub(crate) use self::routes::{Door, STATUS_ROUTE, Site};
pub(crate) use self::server::{Listener, bind, serve};
