//! The options of `sbatch`, `salloc` and `srun`, read as their `getopt_long` reads them.

use strum::IntoStaticStr;

/// The options that the rules need.
#[derive(Clone, Copy, PartialEq, IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub(crate) enum SlurmOption {
    Account,
    Exclusive,
    Gpus,
    GpusPerNode,
    GpusPerSocket,
    GpusPerTask,
    Gres,
    JobName,
    Nodes,
    Ntasks,
    NtasksPerGpu,
    NtasksPerNode,
    SocketsPerNode,
    Time,
    TresPerTask,
}

/// Each long option, with the length of its shortest abbreviation that is no other option's.
const LONG_OPTIONS: [(SlurmOption, usize); 15] = [
    (SlurmOption::Account, 4),
    (SlurmOption::Exclusive, 6),
    (SlurmOption::Gpus, 4),
    (SlurmOption::GpusPerNode, 10),
    (SlurmOption::GpusPerSocket, 10),
    (SlurmOption::GpusPerTask, 10),
    (SlurmOption::Gres, 4),
    (SlurmOption::JobName, 4),
    (SlurmOption::Nodes, 5),
    (SlurmOption::Ntasks, 6),
    (SlurmOption::NtasksPerGpu, 12),
    (SlurmOption::NtasksPerNode, 12),
    (SlurmOption::SocketsPerNode, 3),
    (SlurmOption::Time, 4),
    (SlurmOption::TresPerTask, 6),
];

/// The options that can ask for GPUs of a type.
const GPU_OPTIONS: [SlurmOption; 6] = [
    SlurmOption::Gres,
    SlurmOption::TresPerTask,
    SlurmOption::Gpus,
    SlurmOption::GpusPerNode,
    SlurmOption::GpusPerTask,
    SlurmOption::GpusPerSocket,
];

/// The common options that take no value, or only one after `=`.
const SWITCHES: &str = "exclusive pty contiguous hold immediate label no-kill no-requeue no-shell overcommit overlap \
    oversubscribe parsable quiet requeue spread-job unbuffered verbose wait x11 nice H I k l O Q s u v W";

impl SlurmOption {
    fn from_long(spelling: &str) -> Option<Self> {
        if spelling == "tasks-per-node" {
            return Some(Self::NtasksPerNode);
        }
        let (option, _) = LONG_OPTIONS.into_iter().find(|&(option, shortest)| {
            spelling.len() >= shortest && option.name().starts_with(spelling)
        })?;
        Some(option)
    }

    fn from_letter(letter: &str) -> Option<Self> {
        match letter {
            "A" => Some(Self::Account),
            "G" => Some(Self::Gpus),
            "J" => Some(Self::JobName),
            "N" => Some(Self::Nodes),
            "n" => Some(Self::Ntasks),
            "t" => Some(Self::Time),
            _ => None,
        }
    }

    fn name(self) -> &'static str {
        self.into()
    }
}

/// One word that starts with a dash.
struct OptionWord<'a> {
    spelling: &'a str,
    /// As in `--time=5` or `-t5`.
    attached_value: Option<&'a str>,
    option: Option<SlurmOption>,
}

impl<'a> OptionWord<'a> {
    fn parse(word: &'a str) -> Option<Self> {
        if let Some(long) = word.strip_prefix("--") {
            let name_and_value = long.split_once('=');
            let spelling = name_and_value.map_or(long, |(name, _)| name);
            let attached_value = name_and_value.map(|(_, value)| value);
            return Some(Self {
                spelling,
                attached_value,
                option: SlurmOption::from_long(spelling),
            });
        }

        let short = word.strip_prefix('-')?;
        let (letter, rest) = short.split_at(short.ceil_char_boundary(1));
        let attached_value = (!rest.is_empty()).then_some(rest);
        Some(Self { spelling: letter, attached_value, option: SlurmOption::from_letter(letter) })
    }

    fn takes_next_word(&self) -> bool {
        let name = self.option.map_or(self.spelling, |option| option.name());
        self.attached_value.is_none() && !SWITCHES.split(' ').any(|switch| switch == name)
    }
}

#[derive(Clone)]
pub(crate) struct GivenOption {
    pub(crate) option: SlurmOption,
    pub(crate) value: String,
    pub(crate) line: usize,
}

/// In the order given. If an option is repeated, the last one holds.
#[derive(Default)]
pub(crate) struct SlurmOptions(Vec<GivenOption>);

impl SlurmOptions {
    pub(crate) fn set(&mut self, given: GivenOption) {
        self.0.push(given);
    }

    /// Reads up to the first word that is neither an option nor the value of one, and returns that word.
    pub(crate) fn read<'a>(&mut self, words: &'a [String], line: usize) -> Option<&'a str> {
        let mut words = words.iter().map(String::as_str).peekable();
        while let Some(text) = words.next() {
            let Some(word) = OptionWord::parse(text) else { return Some(text) };
            let value = if word.takes_next_word() {
                words.next_if(|next| !next.starts_with('-'))
            } else {
                word.attached_value
            };
            if let Some(option) = word.option {
                self.set(GivenOption { option, value: value.unwrap_or_default().into(), line });
            }
        }
        None
    }

    pub(crate) fn get(&self, option: SlurmOption) -> Option<&GivenOption> {
        self.0.iter().rfind(|given| given.option == option)
    }

    pub(crate) fn value(&self, option: SlurmOption) -> Option<&str> {
        self.get(option).map(|given| given.value.as_str())
    }

    /// A range such as `2-4` counts as its least.
    fn count(&self, option: SlurmOption) -> Option<f64> {
        let least = self.value(option)?.split(['-', ',']).next()?;
        let count: u32 = least.parse().ok()?;
        (count > 0).then_some(f64::from(count))
    }

    /// Each request for GPUs in that option, as `[TYPE:]COUNT` or less.
    fn gpu_requests(&self, option: SlurmOption) -> Vec<&str> {
        let Some(value) = self.value(option) else { return Vec::new() };
        let lists_any_resource = [SlurmOption::Gres, SlurmOption::TresPerTask].contains(&option);
        let items = value.split(',');
        if lists_any_resource {
            items.filter_map(strip_gpu_resource).collect()
        } else {
            items.collect()
        }
    }

    fn gpu_count(&self, option: SlurmOption) -> Option<f64> {
        self.gpu_requests(option).into_iter().map(count_in_request).reduce(|sum, count| sum + count)
    }

    pub(crate) fn gpu_types(&self) -> Vec<String> {
        let requests = GPU_OPTIONS.into_iter().flat_map(|option| self.gpu_requests(option));
        requests.flat_map(|request| request.split([':', '='])).map(String::from).collect()
    }

    /// The mean for each node. It is `None` if no GPU is asked for, and NaN if a variable holds the number.
    pub(crate) fn gpus_per_node(&self, installed_gpus: Option<u32>) -> Option<f64> {
        let per_node =
            self.gpu_count(SlurmOption::GpusPerNode).or(self.gpu_count(SlurmOption::Gres));
        let per_task =
            self.gpu_count(SlurmOption::GpusPerTask).or(self.gpu_count(SlurmOption::TresPerTask));

        let gpus = if let Some(per_node) = per_node {
            per_node
        } else if let Some(total) = self.gpu_count(SlurmOption::Gpus) {
            self.spread_over_nodes(total, installed_gpus)
        } else if let Some(per_task) = per_task {
            self.gpus_of_tasks(per_task, installed_gpus)
        } else if let Some(per_socket) = self.gpu_count(SlurmOption::GpusPerSocket) {
            per_socket * self.count(SlurmOption::SocketsPerNode).unwrap_or(1.0)
        } else {
            self.gpus_of_tasks(1.0 / self.count(SlurmOption::NtasksPerGpu)?, installed_gpus)
        };
        (gpus != 0.0).then_some(gpus)
    }

    fn node_count(&self) -> Option<f64> {
        if let Some(nodes) = self.count(SlurmOption::Nodes) {
            return Some(nodes);
        }
        Some((self.count(SlurmOption::Ntasks)? / self.count(SlurmOption::NtasksPerNode)?).ceil())
    }

    /// A job with no count of nodes is taken to get as few as it can.
    fn spread_over_nodes(&self, total_gpus: f64, installed_gpus: Option<u32>) -> f64 {
        let fewest_nodes = installed_gpus
            .map_or(1.0, |installed| (total_gpus / f64::from(installed)).ceil().max(1.0));
        total_gpus / self.node_count().unwrap_or(fewest_nodes)
    }

    /// The GPUs that the tasks on one node need.
    fn gpus_of_tasks(&self, gpus_per_task: f64, installed_gpus: Option<u32>) -> f64 {
        match self.count(SlurmOption::Ntasks) {
            Some(tasks) => self.spread_over_nodes((tasks * gpus_per_task).ceil(), installed_gpus),
            None => (self.count(SlurmOption::NtasksPerNode).unwrap_or(1.0) * gpus_per_task).ceil(),
        }
    }
}

/// What follows `gpu` in an item such as `gres/gpu:h100:2`, or `None` for another resource.
fn strip_gpu_resource(item: &str) -> Option<&str> {
    let resource =
        item.strip_prefix("gres").map_or(item, |rest| rest.trim_start_matches(['/', ':']));
    resource.strip_prefix("gpu").filter(|rest| rest.is_empty() || rest.starts_with([':', '=']))
}

fn count_in_request(request: &str) -> f64 {
    let last_part = request.rsplit([':', '=']).next().unwrap_or_default();
    let is_variable = last_part.contains(['$', '{']);
    if is_variable { f64::NAN } else { last_part.parse::<u32>().map_or(1.0, f64::from) }
}
