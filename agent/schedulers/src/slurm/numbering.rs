//! Turns Slurm's GPU indexes into devices, with `gres.conf` and the node's `Gres` as they are now.

use std::path::Path;
use std::time::{Duration, Instant};

use gpuwarden_model::allocation::Problem;
use gpuwarden_model::device::DeviceRef;

use super::client;
use super::grant::Grant;
use super::gres_conf::GresConf;

/// Slurm tells nobody when it has been reconfigured.
const NODE_GRES_VALID_FOR: Duration = Duration::from_mins(10);

#[derive(Clone, Default)]
pub(super) struct Numbering {
    cached: Option<CachedGres>,
}

#[derive(Clone)]
struct CachedGres {
    asked_at: Instant,
    node_gres: String,
}

impl Numbering {
    /// Fills in the grant's devices.
    pub(super) async fn with_devices(
        &mut self,
        grant: Grant,
        node: &str,
        proc: &Path,
    ) -> Result<Grant, Problem> {
        if grant.indexes().count() == 0 {
            return Ok(grant);
        }
        let gres_conf = GresConf::read(node, proc)?;
        let look_up = |node_gres: &str| -> Option<Vec<DeviceRef>> {
            grant.indexes().map(|index| gres_conf.device(index, node_gres)).collect()
        };

        if let Some(cached) = &self.cached
            && cached.asked_at.elapsed() < NODE_GRES_VALID_FOR
            && !gres_conf.has_several_types()
            && let Some(devices) = look_up(&cached.node_gres)
        {
            return Ok(Grant { devices, ..grant });
        }

        let asked_at = Instant::now();
        let node_gres = client::node_gres(node).await?;
        self.cached = Some(CachedGres { asked_at, node_gres: node_gres.clone() });

        let Some(devices) = look_up(&node_gres) else {
            let found = format!("gres.conf does not match Gres={node_gres}");
            return Err(Problem::new(found, "Compare it with `slurmd -G`"));
        };
        Ok(Grant { devices, ..grant })
    }
}
