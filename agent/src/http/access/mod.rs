//! Who may read the port, as `server.web_config` says.

mod passwords;
mod policy;
mod reload;
mod setting_error;
mod tls;
mod tls_settings;
mod watched_files;
mod web_config;

pub(super) use self::policy::Peer;
pub(crate) use self::reload::PortAccess;
