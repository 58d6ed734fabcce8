//! A way to serve the same readings under another program's names.

use std::rc::Rc;
use std::sync::Arc;

use futures_util::future::LocalBoxFuture;
use gpuwarden_sampler::Fields;

use super::{PublishedSnapshot, SharedSnapshot};
use crate::samplers::Samplers;

pub(crate) trait ExtraExporter {
    /// What the samplers are to read for it.
    fn fields(&self) -> Fields;

    /// Runs for as long as the agent does.
    fn attend(
        self: Rc<Self>,
        board: SharedSnapshot,
        samplers: Arc<Samplers>,
    ) -> LocalBoxFuture<'static, ()>;

    /// In the classic text format.
    fn metrics(&self, page: &PublishedSnapshot) -> String;

    /// Whether it has the port to itself, with none of our series and routes.
    fn stands_alone(&self) -> bool;

    /// The type and the text of a page that never changes, and that needs no credentials.
    fn fixed(&self, path: &str) -> Option<(&'static str, &'static str)>;
}
