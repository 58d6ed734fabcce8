//! `--devices`, which chooses the GPUs and MIG instances that have series.

use std::ops::RangeInclusive;
use std::str::FromStr;

use gpuwarden_engine::GpuSnapshot;

#[derive(Clone, Debug, Default)]
pub(super) enum DeviceSelection {
    /// Each GPU's MIG instances, or the GPU itself if it has none.
    #[default]
    Flexible,
    Listed {
        gpu_indexes: Vec<RangeInclusive<u32>>,
        has_instances: bool,
    },
}

#[derive(Debug, thiserror::Error)]
pub(super) enum DeviceSelectionError {
    #[error("expected f, g, g:0,2-4, i or g+i")]
    Malformed,
    #[error("only DCGM knows its ids of instances, so choose all of them with i")]
    InstanceIds,
}

impl FromStr for DeviceSelection {
    type Err = DeviceSelectionError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text == "f" {
            return Ok(Self::Flexible);
        }
        let mut gpu_indexes = Vec::new();
        let mut has_instances = false;
        for part in text.split('+') {
            match part.split_once(':') {
                None if part == "g" => gpu_indexes = vec![0..=u32::MAX],
                None if part == "i" => has_instances = true,
                Some(("g", list)) => {
                    let ranges: Option<_> = list.split(',').map(index_range).collect();
                    gpu_indexes = ranges.ok_or(DeviceSelectionError::Malformed)?;
                }
                Some(("i", _)) => return Err(DeviceSelectionError::InstanceIds),
                _ => return Err(DeviceSelectionError::Malformed),
            }
        }
        Ok(Self::Listed { gpu_indexes, has_instances })
    }
}

/// Parses `3` or `2-4`.
fn index_range(text: &str) -> Option<RangeInclusive<u32>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let range = first.trim().parse().ok()?..=last.trim().parse().ok()?;
    (!range.is_empty()).then_some(range)
}

impl DeviceSelection {
    pub(super) fn includes_whole(&self, gpu: &GpuSnapshot) -> bool {
        match self {
            Self::Flexible => gpu.instances.is_empty(),
            Self::Listed { gpu_indexes, .. } => {
                gpu_indexes.iter().any(|range| range.contains(&gpu.info.index))
            }
        }
    }

    pub(super) fn includes_instances(&self) -> bool {
        match self {
            Self::Flexible => true,
            Self::Listed { has_instances, .. } => *has_instances,
        }
    }
}
