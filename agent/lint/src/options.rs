//! The options of `sbatch`, `salloc` and `srun`, read as their `getopt_long` reads them.

/// Those that we judge, each with its letter and its shortest abbreviation that is no other's.
const KNOWN: [(&str, char, usize); 15] = [
    ("account", 'A', 4),
    ("exclusive", ' ', 6),
    ("gpus", 'G', 4),
    ("gpus-per-node", ' ', 10),
    ("gpus-per-socket", ' ', 10),
    ("gpus-per-task", ' ', 10),
    ("gres", ' ', 4),
    ("job-name", 'J', 4),
    ("nodes", 'N', 5),
    ("ntasks", 'n', 6),
    ("ntasks-per-gpu", ' ', 12),
    ("ntasks-per-node", ' ', 12),
    ("sockets-per-node", ' ', 3),
    ("time", 't', 4),
    ("tres-per-task", ' ', 6),
];

/// The other common ones that take no value, or only one after `=`.
const SWITCHES: &str = "exclusive pty contiguous hold immediate label no-kill no-requeue no-shell overcommit overlap \
    oversubscribe parsable quiet requeue spread-job unbuffered verbose wait x11 nice H I k l O Q s u v W";

/// Each with its value and its line. The last of a name holds.
#[derive(Default)]
pub(super) struct Options(pub(super) Vec<(&'static str, String, usize)>);

impl Options {
    /// Up to the first word that is neither an option nor the value of one, which it returns.
    pub(super) fn read<'a>(&mut self, words: &'a [String], line: usize) -> Option<&'a str> {
        let mut words = words.iter().peekable();
        while let Some(word) = words.next_if(|own| own.starts_with('-')).map(|own| &own[1..]) {
            let (spelt, value, known) = match word.strip_prefix('-') {
                Some(long) => {
                    let (spelt, value) = long
                        .split_once('=')
                        .map_or((long, None), |(name, value)| (name, Some(value)));
                    let spelt = if spelt == "tasks-per-node" { "ntasks-per-node" } else { spelt };
                    (
                        spelt,
                        value,
                        KNOWN.iter().find(|own| spelt.len() >= own.2 && own.0.starts_with(spelt)),
                    )
                }
                None => {
                    let (spelt, value) = word.split_at(word.ceil_char_boundary(1));
                    (
                        spelt,
                        Some(value).filter(|own| !own.is_empty()),
                        KNOWN.iter().find(|own| spelt.starts_with(own.1)),
                    )
                }
            };
            let is_switch = SWITCHES.split(' ').any(|own| own == known.map_or(spelt, |own| own.0));
            let value = value.or_else(|| {
                words.next_if(|own| !is_switch && !own.starts_with('-')).map(String::as_str)
            });
            self.0.extend(known.map(|own| (own.0, value.unwrap_or_default().into(), line)));
        }
        words.next().map(String::as_str)
    }

    pub(super) fn find(&self, name: &str) -> Option<(&str, usize)> {
        self.0.iter().rfind(|own| own.0 == name).map(|own| (&*own.1, own.2))
    }

    pub(super) fn text(&self, name: &str) -> Option<&str> {
        self.find(name).map(|own| own.0)
    }

    /// Of a range, its least.
    fn count(&self, name: &str) -> Option<f64> {
        self.text(name)?
            .split(['-', ','])
            .next()?
            .parse::<u32>()
            .ok()
            .filter(|&own| own > 0)
            .map(f64::from)
    }

    /// Each request of that option, as `[TYPE:]COUNT` or less.
    fn requests<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        let items = self.text(name).into_iter().flat_map(|own| own.split(','));
        items.filter_map(move |item| match name {
            "gres" | "tres-per-task" => {
                let item = item
                    .strip_prefix("gres")
                    .map_or(item, |own| own.trim_start_matches(['/', ':']));
                item.strip_prefix("gpu").filter(|own| own.is_empty() || own.starts_with([':', '=']))
            }
            _ => Some(item),
        })
    }

    fn gpus(&self, name: &str) -> Option<f64> {
        let count = |request: &str| match request.rsplit([':', '=']).next()? {
            last if last.contains(['$', '{']) => Some(f64::NAN),
            last => Some(last.parse::<u32>().map_or(1.0, f64::from)),
        };
        self.requests(name).filter_map(count).reduce(|a, b| a + b)
    }

    pub(super) fn gpu_types(&self) -> Vec<String> {
        let names =
            ["gres", "tres-per-task", "gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket"];
        names
            .into_iter()
            .flat_map(|name| self.requests(name))
            .flat_map(|own| own.split([':', '=']))
            .map(String::from)
            .collect()
    }

    /// On each node, as a mean. `None` if it asks for none, and NaN if a variable has the number.
    /// With no count of nodes, it is taken to get as few as it can.
    pub(super) fn gpus_per_node(&self, node_size: Option<u32>) -> Option<f64> {
        let (nodes, tasks, tasks_per_node) =
            (self.count("nodes"), self.count("ntasks"), self.count("ntasks-per-node"));
        let nodes = nodes.or(tasks.zip(tasks_per_node).map(|(all, each)| (all / each).ceil()));
        let spread = |total: f64| {
            total
                / nodes.unwrap_or(
                    node_size.map_or(1.0, |size| (total / f64::from(size)).ceil().max(1.0)),
                )
        };
        let by_tasks = |each: f64| match (tasks, tasks_per_node) {
            (Some(all), _) => spread((all * each).ceil()),
            (None, on_node) => (on_node.unwrap_or(1.0) * each).ceil(),
        };
        (self.gpus("gpus-per-node").or(self.gpus("gres")))
            .or_else(|| self.gpus("gpus").map(spread))
            .or_else(|| self.gpus("gpus-per-task").or(self.gpus("tres-per-task")).map(by_tasks))
            .or_else(|| {
                Some(self.gpus("gpus-per-socket")? * self.count("sockets-per-node").unwrap_or(1.0))
            })
            .or_else(|| Some(by_tasks(1.0 / self.count("ntasks-per-gpu")?)))
            .filter(|&own| own != 0.0)
    }
}
