//! How many shards, or MPS units, each GPU has. Before 23.11, Slurm does not say so with a job.

use gpuwarden_model::device::DeviceRef;

use super::grant::{SharedGpu, gres_items, parse_count};
use super::gres_conf::{device_number, value};
use super::hostlist;

/// What the node's settings say of its shards.
pub(super) struct ShardSettings<'a> {
    pub(super) node: &'a str,
    pub(super) node_gres: &'a str,
    pub(super) gres_conf: &'a str,
}

impl ShardSettings<'_> {
    /// The part of `device` that the job has.
    pub(super) fn fraction(&self, gpu: &SharedGpu, device: &DeviceRef) -> Option<f64> {
        let total = gpu.total.or_else(|| self.listed(gpu, device)).or_else(|| self.spread(gpu))?;
        (total > 0).then(|| f64::from(gpu.taken) / f64::from(total))
    }

    /// From a line of gres.conf with a `File`, whose `Count` is divided among its files.
    fn listed(&self, gpu: &SharedGpu, device: &DeviceRef) -> Option<u32> {
        self.gres_conf.lines().find_map(|line| {
            let is_here =
                value(line, "NodeName").is_none_or(|nodes| hostlist::contains(nodes, self.node));
            let files = hostlist::expand(value(line, "File")?)?;
            let is_the_device = |file: &String| match device {
                DeviceRef::Minor(minor) => {
                    device_number(std::slice::from_ref(file), "") == Some(*minor)
                }
                // Which file a detected GPU has is not known here, so the first line stands for all.
                _ => true,
            };
            let applies = is_here
                && value(line, "Name")?.eq_ignore_ascii_case(&gpu.gres)
                && files.iter().any(is_the_device);
            let count = parse_count(value(line, "Count")?)?;
            applies.then(|| count / files.len() as u32)
        })
    }

    /// Without such lines, the node's count is spread over its GPUs, and the last ones get the rest.
    fn spread(&self, gpu: &SharedGpu) -> Option<u32> {
        let count_of = |name: &str| -> u32 {
            let items = gres_items(self.node_gres).filter(|item| item.name == name);
            items.filter_map(|item| item.count).fold(0, u32::saturating_add)
        };
        let shards = count_of(&gpu.gres);
        let gpus = count_of("gpu");
        let each = shards.checked_div(gpus)?;
        let has_one_more = gpu.index as u32 >= gpus - shards % gpus;
        Some(each + u32::from(has_one_more))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of a job with one shard of each of four GPUs in turn.
    fn fractions(node_gres: &str, gres_conf: &str) -> [f64; 4] {
        let settings = ShardSettings { node: "n1", node_gres, gres_conf };
        [0, 1, 2, 3].map(|index| {
            let gpu = SharedGpu { index, gres: "shard".into(), taken: 1, total: None };
            settings.fraction(&gpu, &DeviceRef::Minor((index as u32, None))).unwrap()
        })
    }

    #[test]
    fn a_count_for_the_node_is_spread_and_the_last_gpus_get_the_rest() {
        let thirds = 1.0 / 3.0;
        assert_eq!(fractions("gpu:h100:4(S:0),shard:10", ""), [0.5, 0.5, thirds, thirds]);
    }

    #[test]
    fn a_line_with_files_gives_its_count_to_those() {
        let gres_conf = "NodeName=n2 Name=shard Count=99 File=/dev/nvidia0
            Name=shard Count=4 File=/dev/nvidia[0-1]
            Name=shard Count=16 File=/dev/nvidia[2-3]";
        assert_eq!(fractions("gpu:4,shard:20", gres_conf), [0.5, 0.5, 0.125, 0.125]);
    }
}
