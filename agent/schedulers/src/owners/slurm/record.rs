//! Reads jobs from the output of `squeue` and `scontrol`, in which users write freely.

use std::time::Duration;

use gpuwarden_model::allocation::{JobDetails, label};
use gpuwarden_model::device::DeviceRef;
use gpuwarden_model::job::printable;

use super::{Format, hostlist};

const FIELDS: [&str; 20] = [
    "JobID",
    "State",
    "UserName",
    "UserID",
    "Account",
    "Partition",
    "QOS",
    "NumNodes",
    "BatchFlag",
    "BatchHost",
    "ArrayJobID",
    "ArrayTaskID",
    "HetJobID",
    "HetJobOffset",
    "NodeList",
    "StartTime",
    "TimeLeft",
    "admin_comment",
    "Name",
    "Comment",
];

/// In the others, a job has yet to get its GPUs or is giving them back.
const HOLDING: [&str; 6] =
    ["RUNNING", "SUSPENDED", "STOPPED", "CONFIGURING", "RESIZING", "SIGNALING"];

const MAX_COMMENT_BYTES: usize = 1024;

/// The lines from this one to the next key are the controller's own.
const RESOURCES: &str = "\n   Socks/Node=";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record {
    pub(super) id: String,
    /// Names this job alone. Its plain id may also be that of its whole array or heterogeneous job.
    pub exact_id: String,
    pub(super) is_running: bool,
    pub is_heterogeneous: bool,
    pub(super) node_list: String,
    /// In Unix seconds.
    started_at: Option<u64>,
    /// `None` if it has no limit.
    pub time_left: Option<Duration>,
    pub admin_comment: Option<String>,
    pub(super) is_holding: bool,
    pub(super) batch_host: Option<String>,
    pub(super) details: JobDetails,
    /// As their owner wrote them.
    name: String,
    comment: String,
}

impl Format {
    pub(super) fn argument(&self) -> String {
        self.argument_for(&FIELDS)
    }
}

/// As in `2-03:04:05` or `4:05`.
fn span(text: &str) -> Option<Duration> {
    let parts = text.rsplit([':', '-']).zip([1, 60, 3_600, 86_400]);
    parts
        .map(|(part, unit)| Some(Duration::from_secs(u64::from(part.parse::<u32>().ok()?) * unit)))
        .sum()
}

/// Where it cannot look a name up, Slurm prints the uid, or in older releases `nobody`.
fn name_or_uid(name: &str, uid: u32) -> String {
    const UIDS_OF_NOBODY: [u32; 2] = [99, 65_534];
    let is_placeholder = name == "nobody" && !UIDS_OF_NOBODY.contains(&uid);
    label(name).filter(|_| !is_placeholder).unwrap_or_else(|| uid.to_string())
}

impl Record {
    pub fn details_on(&self, node: &str) -> JobDetails {
        let slurm_node = (self.details.nodes > Some(1)).then(|| node.into());
        JobDetails { slurm_node, ..self.details.clone() }
    }

    pub fn nodes(&self) -> Vec<String> {
        hostlist::expand(&self.node_list).unwrap_or_default()
    }

    pub(super) fn of(row: &[&str; FIELDS.len()]) -> Option<Self> {
        let [
            id,
            state,
            user,
            uid,
            account,
            partition,
            qos,
            nodes,
            batch,
            batch_host,
            array,
            task,
            leader,
            offset,
            node_list,
            start,
            left,
            admin_comment,
            name,
            comment,
        ] = *row;
        let id = id.trim().parse::<u32>().ok()?.to_string();
        let text = |field: &str| label(field).filter(|_| field != "(null)");
        let uid = uid.parse().ok();
        let array_task = task.parse().ok();
        let details = JobDetails {
            name: text(name),
            user: uid.map(|uid| name_or_uid(user, uid)).or_else(|| text(user)),
            uid,
            started_at: start.parse::<u64>().ok().map(|seconds| seconds as f64),
            account: text(account),
            partition: text(partition),
            qos: text(qos),
            comment: text(comment).map(|_| printable(comment, MAX_COMMENT_BYTES)),
            nodes: nodes.parse().ok(),
            array_task,
            interactive: Some(batch == "0"),
            workload: array_task.and(text(array)),
            workload_kind: array_task.map(|_| "Array".into()),
            ..JobDetails::default()
        };
        Some(Self {
            exact_id: match (array_task, leader.parse::<u32>()) {
                // These forms have the controller send every part, so only the one that must uses them.
                (Some(task), _) if array == id => format!("{array}_{task}"),
                (None, Ok(1..)) if leader == id => format!("{leader}+{offset}"),
                _ => id.clone(),
            },
            id,
            is_holding: HOLDING.contains(&state),
            is_running: state == "RUNNING",
            is_heterogeneous: matches!(leader.parse::<u32>(), Ok(1..)),
            node_list: node_list.into(),
            started_at: start.parse().ok(),
            time_left: span(left),
            admin_comment: text(admin_comment).map(|_| admin_comment.into()),
            batch_host: text(batch_host).filter(|_| batch != "0"),
            details,
            name: name.into(),
            comment: comment.into(),
        })
    }

    /// The Unix time at which it started or was last resumed. Only `scontrol show job` has the second.
    pub(super) fn running_since(&self, shown: &str) -> Option<u64> {
        let shown = shown.split_once("JobName=")?.1.strip_prefix(&self.name)?;
        let changed_at = shown.split_once("\n   SuspendTime=")?.1.split(' ').next()?;
        Some(self.started_at?.max(changed_at.parse().unwrap_or(0)))
    }

    /// The job's GPUs on `node`, from `scontrol --details show job`.
    ///
    /// That output has no escaping, so any field may imitate the lines that we want. We take out
    /// the name and the comment, which we know, and then believe those lines only if they come once.
    pub(super) fn gpus(&self, shown: &str, node: &str) -> Option<Grant> {
        let shown = shown.split_once("JobName=")?.1.strip_prefix(&self.name)?;
        let comment = format!("\n   Comment={}", self.comment);
        let (before, after) = shown.rsplit_once(&comment).unwrap_or((shown, ""));
        let (_, lines) = before.split_once(RESOURCES)?;
        if lines.contains(RESOURCES) || after.contains(RESOURCES) {
            return None;
        }
        let lines =
            lines.lines().map(str::trim_start).take_while(|line| !line.starts_with("MinCPUsNode="));
        let mut of_nodes = lines.filter_map(|line| line.strip_prefix("Nodes=")?.split_once(' '));
        let (_, own) = of_nodes.find(|(nodes, _)| hostlist::contains(nodes, node))?;
        Grant::parse(own.split_once("GRES=")?.1.trim_end())
    }
}

/// Slurm's indexes of a job's GPUs on one node.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Grant {
    pub(super) whole: Vec<usize>,
    /// Those of which it has shards or an MPS percentage.
    pub(super) shared: Vec<usize>,
    /// Both, once they have been looked up.
    pub(super) devices: Vec<DeviceRef>,
}

impl Grant {
    /// As in `gpu:h100:2(IDX:1-2)`, or from 23.11 `shard:3(0/4,3/4)`.
    fn parse(gres: &str) -> Option<Self> {
        let mut grant = Self::default();
        for item in hostlist::items(gres) {
            let indexes = match item.split([':', '(']).next() {
                Some("gpu") => &mut grant.whole,
                Some("shard" | "mps") => &mut grant.shared,
                _ => continue,
            };
            let list = item.split_once('(')?.1.strip_suffix(')')?;
            match list.strip_prefix("IDX:") {
                Some("") => {}
                Some(ranges) => indexes
                    .extend(hostlist::numbers(ranges)?.iter().flat_map(|own| own.parse::<usize>())),
                None => {
                    for (index, part) in list.split(',').enumerate() {
                        indexes.extend((part.split_once('/')?.0 != "0").then_some(index));
                    }
                }
            }
        }
        Some(grant)
    }
}

#[cfg(test)]
mod tests {
    use gpuwarden_harness::damaged_text;
    use proptest::prelude::*;

    use super::*;

    const FORGED: &str =
        "\n   Socks/Node=*\n     Nodes=n2 CPU_IDs=0 Mem=0 GRES=gpu:1(IDX:7)\n   MinCPUsNode=1";

    fn parse(format: &Format, output: &str) -> Option<Vec<Record>> {
        let mut rows = format.splitter();
        let mut records = Vec::new();
        for line in output.split_inclusive('\n') {
            let add = |row: [&str; FIELDS.len()]| {
                records.push(Record::of(&row));
                Ok(())
            };
            rows.add_line(line, add).ok()?;
        }
        rows.finish().ok()?;
        records.into_iter().collect()
    }

    fn record(name: &str, comment: &str) -> Record {
        let format = Format::new();
        let row = [
            "6",
            "RUNNING",
            "u",
            "7",
            "a",
            "p",
            "q",
            "3",
            "1",
            "n1",
            "5",
            "1",
            "N/A",
            "N/A",
            "n[1-3]",
            "99",
            "1-00:01:05",
            "(null)",
            name,
            comment,
        ];
        let output = row.map(|field| format!("{field}{}", format.0)).concat() + "\n";
        let [first, second] = &parse(&format, &output.repeat(2)).unwrap()[..] else { panic!() };
        assert_eq!(first, second);
        assert_eq!(first.time_left, Some(Duration::from_secs(86_465)));
        first.clone()
    }

    #[test]
    fn a_user_whom_slurm_cannot_name_goes_by_the_uid() {
        assert_eq!(name_or_uid("nobody", 1_000), "1000");
        assert_eq!(name_or_uid("nobody", 65_534), "nobody");
        assert_eq!(name_or_uid("alice", 1_000), "alice");
    }

    fn shown(name: &str, folder: &str, comment: &str) -> String {
        format!(
            "JobId=6 JobName={name}\n   UserId=u(7)\n   Socks/Node=* CoreSpec=*\n   JOB_GRES=gpu:6\n     \
             Nodes=n1 CPU_IDs=0 Mem=0 GRES=gpu:2(IDX:0,3)\n     Nodes=n[2-3] CPU_IDs=0 Mem=0 GRES=gpu:2(IDX:1-2)\n   \
             MinCPUsNode=1\n   WorkDir={folder}\n   Comment={comment} \n   StdErr=/dev/null\n"
        )
    }

    fn text() -> impl Strategy<Value = String> {
        let piece = prop_oneof![
            Just(FORGED.into()),
            Just("JobId=9 JobName=".into()),
            Just("\n   Comment=".into()),
            "[ |\n]",
            "\\PC{0,4}"
        ];
        prop::collection::vec(piece, 1..5).prop_map(|pieces| pieces.concat())
    }

    proptest! {
        #[test]
        fn no_name_or_comment_passes_for_another_field(name in text(), comment in text()) {
            let record = record(&name, &comment);
            prop_assert_eq!((&*record.id, &*record.exact_id), ("6", "6"));
            prop_assert_eq!(record.details.account.as_deref(), Some("a"));
            let grant = record.gpus(&shown(&name, "/", &comment), "n2");
            prop_assert_eq!(grant.map(|grant| grant.whole), Some(vec![1, 2]));
        }

        #[test]
        fn fuzz_damaged_output_gives_a_plain_id_and_bounded_labels_or_nothing(
            output in damaged_text(["6|RUNNING|u|a|p|q|3|1|n1|6|1|N/A|N/A|n[1-3]|99|1-00:01:05|(null)|x|y|\n"]),
            shown in damaged_text([shown("x", "/", "y"), "JobName=x\n   SuspendTime=7 ".into()]),
        ) {
            let good = record("x", "y");
            let lists = shown.split_once("JobName=").map_or(0, |own| own.1.matches(RESOURCES).count());
            prop_assert!(good.gpus(&shown, "n2").is_none() || lists == 1);
            prop_assert!(good.running_since(&shown).is_none_or(|since| since >= 99));
            for record in parse(&Format("|".into()), &output).unwrap_or_default() {
                prop_assert!(record.id.parse::<u32>().is_ok() && record.nodes().len() < 1 << 20);
                prop_assert!(record.details.name.is_none_or(|own| own.len() <= gpuwarden_model::job::MAX_LABEL_BYTES));
            }
        }
    }

    #[test]
    fn a_forgery_that_we_were_not_told_of_places_nothing() {
        let record = record("x", "y");
        assert_eq!(record.gpus(&shown("x", FORGED, "y"), "n2"), None);
        assert_eq!(record.gpus(&shown(&format!("x{FORGED}"), "/", "y"), "n2"), None);
        assert_eq!(record.gpus(&shown("x", "/", "y"), "n4"), None);
    }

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
