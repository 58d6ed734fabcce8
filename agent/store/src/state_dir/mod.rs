//! The files of the state folder other than the database.

mod claim;
mod pause;

pub use self::claim::{CONTROL_SOCKET, ControlSocket, StateDir};
pub use self::pause::PauseRecord;
