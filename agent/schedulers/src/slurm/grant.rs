//! The GPUs that Slurm has given a job on one node.

use gpuwarden_model::device::DeviceRef;

use super::hostlist;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Grant {
    /// Slurm's indexes of the GPUs that the job has to itself.
    pub(super) whole: Vec<usize>,
    /// Those of which it has shards or an MPS percentage.
    pub(super) shared: Vec<usize>,
    /// Both, once they have been looked up.
    pub(super) devices: Vec<DeviceRef>,
}

impl Grant {
    /// As in `gpu:h100:2(IDX:1-2)`, or from 23.11 `shard:3(0/4,3/4)`.
    pub(super) fn parse(gres: &str) -> Option<Self> {
        let mut grant = Self::default();
        for item in hostlist::items(gres) {
            match item.split([':', '(']).next() {
                Some("gpu") => grant.whole.extend(parse_indexes(item)?),
                Some("shard" | "mps") => grant.shared.extend(parse_indexes(item)?),
                _ => {}
            }
        }
        Some(grant)
    }

    pub(super) fn indexes(&self) -> impl Iterator<Item = usize> {
        self.whole.iter().chain(&self.shared).copied()
    }

    /// Whether no two jobs can have these grants at the same time.
    pub(super) fn conflicts_with(&self, other: &Self) -> bool {
        other.indexes().any(|index| self.whole.contains(&index))
            || self.indexes().any(|index| other.whole.contains(&index))
    }
}

fn parse_indexes(item: &str) -> Option<Vec<usize>> {
    let (_, list) = item.split_once('(')?;
    let list = list.strip_suffix(')')?;
    match list.strip_prefix("IDX:") {
        Some("") => Some(Vec::new()),
        Some(ranges) => {
            let numbers = hostlist::numbers(ranges)?;
            Some(numbers.iter().filter_map(|number| number.parse().ok()).collect())
        }
        None => indexes_with_shares(list),
    }
}

/// The list has `TAKEN/TOTAL` for each of the node's GPUs.
fn indexes_with_shares(list: &str) -> Option<Vec<usize>> {
    let mut indexes = Vec::new();
    for (index, share) in list.split(',').enumerate() {
        let (taken, _total) = share.split_once('/')?;
        if taken != "0" {
            indexes.push(index);
        }
    }
    Some(indexes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn grants_are_read_in_every_releases_form() {
        let read = |gres| Grant::parse(gres).map(|grant| (grant.whole, grant.shared));
        assert_eq!(read(""), Some((vec![], vec![])));
        assert_eq!(
            read("gpu:a:1(IDX:0),nic(CNT:2),gpu:1g.5gb:2(IDX:2,10)"),
            Some((vec![0, 2, 10], vec![]))
        );
        assert_eq!(read("shard:h100:3(0/4,3/4,0/4)"), Some((vec![], vec![1])));
        assert_eq!(read("mps:50(IDX:2)"), Some((vec![], vec![2])));
        assert_eq!(read("gpu(CNT:2)"), None);
    }
}
