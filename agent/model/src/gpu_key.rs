//! The name under which a board or one of its MIG instances is kept.

use std::borrow::Borrow;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// A board's key is its UUID, and an instance's is that UUID, a slash and the instance's id. Keys are
/// stored in this form, and in their order a board comes just before its instances.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct GpuKey(Arc<str>);

impl GpuKey {
    pub fn board(uuid: &str) -> Self {
        Self(uuid.into())
    }

    pub fn instance(board_uuid: &str, id: u32) -> Self {
        Self(format!("{board_uuid}/{id}").into())
    }

    /// The key of the instance with that id, or with `None` of the board.
    pub fn new(board_uuid: &str, instance_id: Option<u32>) -> Self {
        match instance_id {
            Some(id) => Self::instance(board_uuid, id),
            None => Self::board(board_uuid),
        }
    }

    pub fn is_board(&self, uuid: &str) -> bool {
        *self.0 == *uuid
    }

    pub fn is_instance_of(&self, board_uuid: &str) -> bool {
        self.0.strip_prefix(board_uuid).is_some_and(|rest| rest.starts_with('/'))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// A map with these keys can be asked for a board by its UUID.
impl Borrow<str> for GpuKey {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for GpuKey {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_instance_belongs_only_to_the_board_with_its_whole_uuid() {
        let key = GpuKey::instance("GPU-ab", 1);
        assert!(key.is_instance_of("GPU-ab"));
        assert!(!key.is_instance_of("GPU-a"));
        assert!(!key.is_board("GPU-ab"));
        assert!(!GpuKey::board("GPU-ab").is_instance_of("GPU-ab"));
    }

    #[test]
    fn a_board_sorts_just_before_its_instances() {
        assert!(GpuKey::board("GPU-a") < GpuKey::instance("GPU-a", 0));
        assert!(GpuKey::instance("GPU-a", 13) < GpuKey::board("GPU-b"));
    }
}
