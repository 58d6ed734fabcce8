//! Turns Slurm's GPU indexes into devices, with `gres.conf` and the node's `Gres` as they are now.

use std::path::Path;
use std::time::{Duration, Instant};

use gpuwarden_model::allocation::Problem;
use gpuwarden_model::device::DeviceRef;

use super::client;
use super::gres_conf::Gpus;
use super::record::Grant;

/// Slurm tells nobody when it has been reconfigured.
const BELIEVED_FOR: Duration = Duration::from_mins(10);

#[derive(Clone, Default)]
pub(super) struct Numbering {
    node_gres: Option<(Instant, String)>,
}

impl Numbering {
    pub(super) async fn devices(
        &mut self,
        grant: &Grant,
        node: &str,
        proc: &Path,
    ) -> Result<Vec<DeviceRef>, Problem> {
        let indexes = || grant.whole.iter().chain(&grant.shared);
        if indexes().count() == 0 {
            return Ok(Vec::new());
        }
        let gpus = Gpus::read(node, proc)?;
        let look_up = |gres: &str| {
            indexes().map(|&index| gpus.device(index, gres)).collect::<Option<Vec<_>>>()
        };
        let known = self
            .node_gres
            .as_ref()
            .filter(|(at, _)| at.elapsed() < BELIEVED_FOR && !gpus.has_several_types());
        if let Some(devices) = known.and_then(|(_, gres)| look_up(gres)) {
            return Ok(devices);
        }
        let (_, gres) = self.node_gres.insert((Instant::now(), client::node_gres(node).await?));
        look_up(gres).ok_or_else(|| {
            Problem::new(
                format!("gres.conf does not match Gres={gres}"),
                "Compare it with `slurmd -G`",
            )
        })
    }
}
