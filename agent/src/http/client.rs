//! Who is asking, as far as limits are concerned.

use std::net::IpAddr;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Client {
    /// On the port.
    Address(IpAddr),
    /// On a socket, by uid.
    User(u32),
}
