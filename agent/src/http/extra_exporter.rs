//! A way to serve the same readings under another program's names.

use std::rc::Rc;
use std::sync::Arc;

use futures_util::future::LocalBoxFuture;
use gpuwarden_sampler::Fields;

use crate::published::{PublishedSnapshot, SharedSnapshot};
use crate::samplers::Samplers;

pub(crate) struct StaticPage {
    pub(crate) content_type: &'static str,
    pub(crate) body: &'static str,
}

pub(crate) trait ExtraExporter {
    /// The further fields that the samplers must read for it.
    fn fields(&self) -> Fields;

    /// Its background work, which runs for as long as the agent does.
    fn run(
        self: Rc<Self>,
        shared_snapshot: SharedSnapshot,
        samplers: Arc<Samplers>,
    ) -> LocalBoxFuture<'static, ()>;

    /// Its series, in the classic text format.
    fn metrics(&self, published: &PublishedSnapshot) -> String;

    /// Whether it has the port to itself, with none of our series and routes.
    fn stands_alone(&self) -> bool;

    /// The page at `path`, if it has one that never changes, and that needs no credentials.
    fn static_page(&self, path: &str) -> Option<StaticPage>;
}
