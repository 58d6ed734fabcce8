//! `gres.conf`, which says what device each of Slurm's GPU indexes stands for.

use std::path::{Path, PathBuf};

use gpuwarden_io::input::{self, Budget};
use gpuwarden_model::allocation::Problem;
use gpuwarden_model::device::{DeviceNumber, DeviceRef, SlurmDeviceOrder};

use super::hostlist;

const FIX: &str = "Let the agent read the gres.conf that slurmd uses, or set SLURM_CONF";
const MAX_INCLUDE_DEPTH: u32 = 8;
const MAX_DEVICES: usize = 1_024;

/// Configless nodes have only the first. Then come the packages' and the source build's.
const FOLDERS: [&str; 4] = ["/run/slurm/conf", "/etc/slurm", "/etc/slurm-llnl", "/usr/local/etc"];

/// The folder that holds `slurm.conf`.
pub(super) fn folder() -> Option<PathBuf> {
    let named = std::env::var_os("SLURM_CONF").map(PathBuf::from);
    let usual = FOLDERS.map(|folder| Path::new(folder).join("slurm.conf"));
    Some(named.into_iter().chain(usual).find(|file| file.exists())?.parent()?.into())
}

/// What it says of this node's GPUs.
#[derive(Debug, PartialEq)]
pub(super) enum Gpus {
    /// Each with its type, in the order of the lines.
    Listed(Vec<(String, DeviceNumber)>),
    Detected(SlurmDeviceOrder),
}

impl Gpus {
    /// `node_gres` is as in `gpu:b:2(S:0),gpu:a:2`. slurmd numbers the devices in the order of
    /// those types, and leaves out the files beyond their counts.
    pub(super) fn device(&self, index: usize, node_gres: &str) -> Option<DeviceRef> {
        let items = hostlist::items(node_gres)
            .filter_map(|item| item.split('(').next()?.strip_prefix("gpu:"));
        let counted = |item: &str| {
            let (kind, count) = item.rsplit_once(':').unwrap_or(("", item));
            Some((kind.to_lowercase(), usize::from(count.parse::<u16>().ok()?)))
        };
        let (types, counts): (Vec<String>, Vec<usize>) =
            items.map(counted).collect::<Option<_>>()?;
        match self {
            Self::Listed(files) => {
                let mut sorted = Vec::new();
                for (kind, count) in types.iter().zip(counts) {
                    let own = files
                        .iter()
                        .filter(|(own, _)| kind.is_empty() || own.eq_ignore_ascii_case(kind));
                    let places = own.map(|&(_, place)| Some(place)).chain(std::iter::repeat(None));
                    sorted.extend(places.take(count.min(files.len())));
                }
                (*sorted.get(index)?).map(DeviceRef::Minor)
            }
            Self::Detected(lineup) => {
                let count = counts.iter().sum();
                (index < count).then(|| {
                    DeviceRef::Detected(
                        index,
                        SlurmDeviceOrder { types, count, ..lineup.clone() }.into(),
                    )
                })
            }
        }
    }

    /// Whether a change to the node's `Gres` alone could renumber the devices.
    pub(super) fn has_several_types(&self) -> bool {
        matches!(self, Self::Listed(files) if files.iter().any(|(kind, _)| *kind != files[0].0))
    }

    pub(super) fn read(node: &str, proc: &Path) -> Result<Self, Problem> {
        let folder = folder().ok_or_else(|| Problem::new("cannot find slurm.conf", FIX))?;
        let mig_minors = input::read(proc.join("driver/nvidia-caps/mig-minors"));
        let mig_minors = String::from_utf8(mig_minors.unwrap_or_default()).unwrap_or_default();
        let path = folder.join("gres.conf");
        Self::parse(&load(&path)?, node, &mig_minors)
            .map_err(|reason| Problem::new(format!("{}: {reason}", path.display()), FIX))
    }

    fn parse(text: &str, node: &str, mig_minors: &str) -> Result<Self, String> {
        let (mut places, mut detection, mut own_detection) = (Vec::new(), None, None);
        for line in text.lines() {
            let value = |key: &str| {
                let mut pairs = line.split_whitespace().filter_map(|word| word.split_once('='));
                Some(pairs.find(|(own, _)| own.eq_ignore_ascii_case(key))?.1.trim_matches('"'))
            };
            match value("NodeName") {
                Some(nodes) if !hostlist::contains(nodes, node) => continue,
                Some(_) => own_detection = value("AutoDetect").or(own_detection),
                None => detection = value("AutoDetect").or(detection),
            }
            if value("Name").is_some_and(|name| name.eq_ignore_ascii_case("gpu")) {
                let expand = |list| hostlist::expand(list).ok_or(format!("cannot read {list}"));
                let place = |files: &[String]| {
                    let kind = value("Type").unwrap_or_default().to_owned();
                    place(files, mig_minors)
                        .map(|place| (kind, place))
                        .ok_or(format!("{} is no NVIDIA GPU", files.join(",")))
                };
                if let Some(list) = value("MultipleFiles") {
                    places.push(place(&expand(list)?)?);
                } else if let Some(list) = value("File").or(value("Files")) {
                    for file in expand(list)? {
                        places.push(place(&[file])?);
                    }
                }
                if places.len() > MAX_DEVICES {
                    return Err(format!("it gives {node} more than {MAX_DEVICES} GPUs"));
                }
            }
        }
        match own_detection.or(detection).map(str::to_lowercase).as_deref() {
            None | Some("off") if places.is_empty() => {
                Err(format!("it gives {node} no GPU's file"))
            }
            None | Some("off") => Ok(Self::Listed(places)),
            Some(how) => {
                let only = places.into_iter().map(|(_, place)| place).collect();
                let by_index = (how != "full").then_some(how != "nvidia");
                Ok(Self::Detected(SlurmDeviceOrder {
                    only,
                    by_index,
                    ..SlurmDeviceOrder::default()
                }))
            }
        }
    }
}

/// The text, with its lines joined, its comments dropped and its includes in place.
fn load(path: &Path) -> Result<String, Problem> {
    load_part(path, 0, &mut Budget::new("gres.conf with its includes", input::MAX_FILE_BYTES))
}

fn load_part(path: &Path, depth: u32, budget: &mut Budget) -> Result<String, Problem> {
    let fail =
        |cause: String| Problem::new(format!("cannot read {}: {cause}", path.display()), FIX);
    if depth > MAX_INCLUDE_DEPTH {
        return Err(fail("it includes itself".into()));
    }
    let bytes = input::read(path).map_err(|error| fail(error.to_string()))?;
    budget.spend(bytes.len()).map_err(|error| fail(error.to_string()))?;
    let mut text = String::new();
    for line in String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').lines() {
        let line = line.split('#').next().unwrap_or_default().trim_end();
        match (line.trim_start().split_once(char::is_whitespace), line.strip_suffix('\\')) {
            (Some((word, file)), _) if word.eq_ignore_ascii_case("include") => {
                text += &load_part(&path.with_file_name("").join(file.trim()), depth + 1, budget)?;
            }
            (_, Some(start)) => text += start,
            _ => text.extend([line, "\n"]),
        }
    }
    Ok(text)
}

/// A MIG instance has its board's file, and those of its capabilities.
fn place(files: &[String], mig_minors: &str) -> Option<DeviceNumber> {
    let numbers = |prefix: &'static str| {
        files.iter().filter_map(move |file| {
            file.rsplit('/').next()?.strip_prefix(prefix)?.parse::<u32>().ok()
        })
    };
    let Some(capability) = numbers("nvidia-cap").next() else {
        return Some((numbers("nvidia").next()?, None));
    };
    // As in `gpu0/gi1/access 12`.
    let line = mig_minors.lines().find(|line| line.ends_with(&format!(" {capability}")))?;
    let mut parts = line.split('/');
    let mut number = |prefix| parts.next()?.strip_prefix(prefix)?.parse().ok();
    Some((number("gpu")?, Some(number("gi")?)))
}

#[cfg(test)]
mod tests {
    use gpuwarden_harness::damaged_text;

    use super::*;

    fn read(text: &str) -> Result<Gpus, String> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("gres.conf"), text).unwrap();
        std::fs::write(folder.path().join("more"), "Name=gpu File=/dev/nvidia7").unwrap();
        let text = load(&folder.path().join("gres.conf")).map_err(|problem| problem.found)?;
        Gpus::parse(&text, "n2", "config 1\ngpu1/gi2/access 156\ngpu1/gi2/ci0/access 157\n")
    }

    fn devices(text: &str, node_gres: &str) -> Vec<DeviceRef> {
        let gpus = read(text).unwrap();
        (0..).map_while(|index| gpus.device(index, node_gres)).collect()
    }

    #[test]
    fn includes_and_ranges_cannot_multiply_without_limit() {
        let refusal = |text: &str| read(text).err().unwrap();
        let includes = "include more\n".repeat(200_000);
        assert!(refusal(&includes).ends_with("gres.conf with its includes is over 4 MiB"));
        assert_eq!(refusal("Name=gpu File=/dev/nvidia[0-1024]"), "it gives n2 more than 1024 GPUs");
    }

    #[test]
    fn the_nodes_own_gres_decides_the_order_of_types_and_their_counts() {
        let text = "Name=gpu Type=a File=/dev/nvidia[0-1]\nName=gpu Type=B File=/dev/nvidia[2-3]";
        assert_eq!(
            devices(text, "gpu:b:1(S:0,1),nic:2,gpu:a:2"),
            [2, 0, 1].map(|minor| DeviceRef::Minor((minor, None)))
        );
        assert_eq!(devices("AutoDetect=nvml", &format!("gpu:a:2,gpu:b:{}", usize::MAX)), []);
    }

    #[test]
    fn this_nodes_files_come_in_the_order_of_their_lines() {
        let text = "# Name=gpu File=/dev/nvidia9\n\
            NodeName=n[3-4] Name=gpu File=/dev/nvidia[0-7]\n\
            nodename=n[1-2] name=gpu type=a100 \\\n file=/dev/nvidia[2-3],/dev/nvidia5 # two\r\n\
            Name=shard Count=8 File=/dev/nvidia2\n\
            Name=gpu MultipleFiles=/dev/nvidia1,/dev/nvidia-caps/nvidia-cap[156-157]\n\
            Include more";
        let expected = [(2, None), (3, None), (5, None), (1, Some(2)), (7, None)];
        assert_eq!(devices(text, "gpu:5,shard:8"), expected.map(DeviceRef::Minor));
    }

    #[test]
    fn a_nodes_own_detection_overrides_the_clusters() {
        let detected = |by_index| {
            Ok(Gpus::Detected(SlurmDeviceOrder { by_index, ..SlurmDeviceOrder::default() }))
        };
        assert_eq!(read("AutoDetect=nvml"), detected(Some(true)));
        assert_eq!(read("NodeName=n2 AutoDetect=nvidia\nAutoDetect=nvml"), detected(Some(false)));
        assert_eq!(read("AutoDetect=full"), detected(None));
        let off = "AutoDetect=nvml\nNodeName=n2 AutoDetect=off Name=gpu File=/dev/nvidia1";
        assert_eq!(devices(off, "gpu:1"), [DeviceRef::Minor((1, None))]);
    }

    #[test]
    fn what_cannot_be_placed_is_an_error_and_never_a_guess() {
        for (text, reason) in [
            ("NodeName=n1 Name=gpu File=/dev/nvidia0", "gives n2 no GPU"),
            ("Name=gpu File=/dev/dri/card0", "is no NVIDIA GPU"),
            ("Name=gpu File=/dev/nvidia[0-", "cannot read /dev/nvidia[0-"),
            ("Name=gpu File=/dev/nvidia-caps/nvidia-cap15", "is no NVIDIA GPU"),
            ("include gres.conf", "includes itself"),
        ] {
            assert!(read(text).unwrap_err().contains(reason), "{text}");
        }
    }

    proptest::proptest! {
        #[test]
        fn fuzz_only_a_file_that_is_named_becomes_a_device(
            text in damaged_text([
                "NodeName=n[1-2],r[01-03]x[1,2] Name=gpu Type=a File=/dev/nvidia[0-3]",
                "AutoDetect=nvml\nName=gpu MultipleFiles=/dev/nvidia1,/dev/nvidia-caps/nvidia-cap[156-157]",
            ]),
            node_gres in damaged_text(["gpu:a:2(S:0,1),nic:2,gpu:b:2", "gpu:4"]),
        ) {
            if let Ok(gpus) = Gpus::parse(&text, "n2", "gpu1/gi2/access 156\n") {
                let is_named = matches!(gpus.device(1, &node_gres), Some(DeviceRef::Minor(_)));
                assert!(!is_named || text.contains("nvidia"));
            }
        }
    }
}
