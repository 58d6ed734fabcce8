//! The settings and their defaults.

mod choices;
pub mod dcgm_exporter;
mod file;
mod host;
mod limits;
mod prices;
mod severity;
mod teams;
mod url;
mod values;

use std::collections::BTreeMap;
use std::net::{Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use gpuwarden_model::rule::RuleName;
use serde::Deserialize;

use self::choices::MappedScheduler;
pub use self::choices::{Mode, SchedulerName, SeverityLevel, SourceName};
pub use self::file::{ConfigError, SYSTEM_FILE, load, locate};
pub use self::prices::NodeLabels;
use self::prices::{Amount, Condition};
pub use self::teams::Teams;
pub use self::url::HttpUrl;
pub use self::values::{MaxNodes, is_host_engine, is_selector, parse_address};
use self::values::{address, duration, duration_or_never};

/// A longer gap between activity readings could hide a burst of work, so it is unknown time.
/// The rule is one second; the rest lets a log taken once a second run late.
pub const MAX_ACTIVITY_GAP: Duration = Duration::from_millis(1250);

/// The commented defaults.
pub const DEFAULT_FILE: &str = include_str!("default.toml");
pub const DEFAULT_PORT: u16 = 9488;

const DAEMONS: [&str; 6] = [
    "nvidia-cuda-mps-server",
    "nvidia-persistenced",
    "nv-fabricmanager",
    "nv-hostengine",
    "dcgm-exporter",
    "Xorg",
];

macro_rules! sections {
    ($($(#[$section_attribute:meta])* $section:ident { $($(#[$attribute:meta])* $key:ident: $type:ty = $default:expr,)* })*) => {$(
        #[derive(Clone, Debug, PartialEq, Deserialize)]
        #[serde(default, deny_unknown_fields, expecting = "a table of settings")]
        $(#[$section_attribute])*
        pub struct $section {
            $($(#[$attribute])* pub $key: $type,)*
        }

        impl Default for $section {
            fn default() -> Self {
                Self { $($key: $default,)* }
            }
        }
    )*};
}

sections! {
    Config {
        server: ServerSettings = ServerSettings::default(),
        sampling: SamplingSettings = SamplingSettings::default(),
        dcgm: DcgmSettings = DcgmSettings::default(),
        host: HostSettings = HostSettings::default(),
        state: StateSettings = StateSettings::default(),
        owners: OwnersSettings = OwnersSettings::default(),
        idle: IdleSettings = IdleSettings::default(),
        health: HealthSettings = HealthSettings::default(),
        cordon: CordonSettings = CordonSettings::default(),
        findings: FindingsSettings = FindingsSettings::default(),
        reaper: ReaperSettings = ReaperSettings::default(),
        cost: CostSettings = CostSettings::default(),
        fleet: FleetSettings = FleetSettings::default(),
        dcgm_exporter: dcgm_exporter::DcgmExporterSettings = Default::default(),
    }
    ServerSettings {
        #[serde(deserialize_with = "address")]
        listen: SocketAddr = (Ipv6Addr::UNSPECIFIED, DEFAULT_PORT).into(),
        web_config: Option<PathBuf> = None,
        job_socket: Option<PathBuf> = None,
        max_connections: usize = 128,
        #[serde(deserialize_with = "duration")]
        header_timeout: Duration = Duration::from_secs(5),
        #[serde(deserialize_with = "duration")]
        idle_timeout: Duration = Duration::from_mins(2),
    }
    SamplingSettings {
        source: SourceName = SourceName::Nvml,
        #[serde(deserialize_with = "duration")]
        interval: Duration = Duration::from_millis(100),
        #[serde(deserialize_with = "duration")]
        window: Duration = Duration::from_secs(60),
        #[serde(deserialize_with = "duration")]
        history: Duration = Duration::from_mins(10),
        #[serde(deserialize_with = "duration")]
        stale_after: Duration = Duration::from_secs(5),
        driver_budget: f64 = 0.05,
    }
    DcgmSettings {
        host_engine: Option<String> = None,
        profiling: bool = false,
        /// DCGM is left alone until the samplers are resumed.
        #[serde(skip)]
        on_demand: bool = false,
    }
    HostSettings {
        node_name: Option<String> = None,
        proc: PathBuf = "/proc".into(),
        sys: PathBuf = "/sys".into(),
        cgroup: PathBuf = "/sys/fs/cgroup".into(),
        kernel_log: PathBuf = "/dev/kmsg".into(),
        driver_roots: Vec<PathBuf> = Vec::new(),
        kubelet_socket: PathBuf = "/var/lib/kubelet/pod-resources/kubelet.sock".into(),
    }
    StateSettings {
        dir: Option<PathBuf> = None,
        #[serde(deserialize_with = "duration")]
        retention: Duration = Duration::from_hours(90 * 24),
        ledger_log: Option<PathBuf> = None,
        /// There is no folder, and so no record and no control socket.
        #[serde(skip)]
        is_off: bool = false,
    }
    OwnersSettings {
        scheduler: SchedulerName = SchedulerName::Auto,
        team_label: String = "team".into(),
        job_mapping_dir: Option<PathBuf> = None,
        job_mapping_scheduler: MappedScheduler = MappedScheduler::Other,
        trust_nested_slurm: bool = false,
        #[serde(deserialize_with = "duration")]
        keep_ended: Duration = Duration::from_mins(5),
        daemons: Vec<String> = DAEMONS.map(String::from).into(),
        teams: Teams = Teams::default(),
    }
    IdleSettings {
        #[serde(deserialize_with = "duration")]
        after: Duration = Duration::from_hours(1),
        threshold: f64 = 0.01,
    }
    HealthSettings {
        #[serde(deserialize_with = "duration")]
        ecc_window: Duration = Duration::from_mins(1),
        ecc_corrected_warning: u64 = 10,
        ecc_corrected_critical: u64 = 1000,
        #[serde(deserialize_with = "duration")]
        leaked_after: Duration = Duration::from_mins(1),
        #[serde(deserialize_with = "duration")]
        misuse_after: Duration = Duration::from_secs(10),
        #[serde(deserialize_with = "duration")]
        contained_once_in: Duration = Duration::from_hours(24),
        #[serde(deserialize_with = "duration")]
        xid_warning_for: Duration = Duration::from_hours(1),
        #[serde(deserialize_with = "duration")]
        stalled_after: Duration = Duration::from_mins(5),
        #[serde(deserialize_with = "duration")]
        clear_after: Duration = Duration::from_secs(30),
        expected_gpus: Option<u32> = None,
        #[serde(deserialize_with = "duration")]
        unreadable_after: Duration = Duration::from_mins(5),
        #[serde(deserialize_with = "duration")]
        fabric_grace: Duration = Duration::from_mins(5),
        retired_pages: u32 = 63,
        throttled_share: f64 = 0.1,
        memory_pressure: f64 = 0.95,
        severity: BTreeMap<RuleName, SeverityLevel> = BTreeMap::new(),
    }
    CordonSettings {
        mode: Mode = Mode::DryRun,
        max_nodes: MaxNodes = MaxNodes::Percent(10.0),
        #[serde(deserialize_with = "duration_or_never")]
        recover_after: Option<Duration> = None,
    }
    FindingsSettings {
        #[serde(deserialize_with = "duration")]
        after: Duration = Duration::from_mins(10),
        low_utilization: f64 = 0.3,
        low_memory: f64 = 0.3,
        waiting_share: f64 = 0.3,
        imbalance: f64 = 0.2,
        full_memory: f64 = 0.95,
        #[serde(deserialize_with = "duration")]
        oom_within: Duration = Duration::from_secs(10),
    }
    ReaperSettings {
        mode: Mode = Mode::DryRun,
        #[serde(deserialize_with = "duration")]
        grace: Duration = Duration::from_mins(15),
        #[serde(deserialize_with = "duration")]
        max_idle_after: Duration = Duration::from_hours(12),
        max_per_hour: usize = 3,
        exempt: ExemptSettings = ExemptSettings::default(),
        owner_kinds: Vec<String> = Vec::new(),
    }
    ExemptSettings {
        users: Vec<String> = Vec::new(),
        teams: Vec<String> = Vec::new(),
        partitions: Vec<String> = Vec::new(),
        qos: Vec<String> = Vec::new(),
        namespaces: Vec<String> = Vec::new(),
    }
    CostSettings {
        currency: String = "USD".into(),
        gpu_hour: BTreeMap<String, Amount> = BTreeMap::new(),
        factor: BTreeMap<Condition, Amount> = BTreeMap::new(),
    }
    FleetSettings {
        prometheus: Option<HttpUrl> = None,
        selector: String = String::new(),
        bearer_token_file: Option<PathBuf> = None,
        ca_file: Option<PathBuf> = None,
        tenant: Option<String> = None,
        #[serde(deserialize_with = "duration")]
        stale_after: Duration = Duration::from_secs(90),
    }
}

impl Config {
    /// What is allowed, but may not be meant.
    pub fn caution(&self) -> Option<&'static str> {
        (self.sampling.interval > MAX_ACTIVITY_GAP).then_some(
            "sampling.interval is over a second, which is too coarse to ever call a GPU idle",
        )
    }

    /// Takes from `new` what can change while the agent runs, and names the rest that differs.
    pub fn reload(&mut self, new: Self) -> Vec<&'static str> {
        let (owners, theirs) = (&mut self.owners, new.owners);
        let fixed = [
            ("server", self.server != new.server),
            ("sampling.source", self.sampling.source != new.sampling.source),
            ("sampling.interval", self.sampling.interval != new.sampling.interval),
            ("sampling.driver_budget", self.sampling.driver_budget != new.sampling.driver_budget),
            ("dcgm", self.dcgm != new.dcgm),
            ("host", self.host != new.host),
            ("state", self.state != new.state),
            ("dcgm_exporter", self.dcgm_exporter != new.dcgm_exporter),
            ("cost.currency", self.cost.currency != new.cost.currency),
            ("owners.scheduler", owners.scheduler != theirs.scheduler),
            ("owners.team_label", owners.team_label != theirs.team_label),
            ("owners.job_mapping_dir", owners.job_mapping_dir != theirs.job_mapping_dir),
            (
                "owners.job_mapping_scheduler",
                owners.job_mapping_scheduler != theirs.job_mapping_scheduler,
            ),
        ];
        self.sampling.window = new.sampling.window;
        self.sampling.stale_after = new.sampling.stale_after;
        (owners.trust_nested_slurm, owners.keep_ended) =
            (theirs.trust_nested_slurm, theirs.keep_ended);
        (owners.daemons, owners.teams) = (theirs.daemons, theirs.teams);
        self.sampling.history = new.sampling.history;
        (self.idle, self.health, self.cordon) = (new.idle, new.health, new.cordon);
        (self.findings, self.reaper, self.fleet) = (new.findings, new.reaper, new.fleet);
        // Prices in a new currency would be added to sums in the old one.
        if self.cost.currency == new.cost.currency {
            self.cost = new.cost;
        }
        fixed.into_iter().filter_map(|(name, differs)| differs.then_some(name)).collect()
    }

    /// The simulator's GPUs are in no kernel's log.
    pub fn kernel_log(&self) -> Option<&Path> {
        let path = &*self.host.kernel_log;
        (self.sampling.source != SourceName::Sim && !path.as_os_str().is_empty()).then_some(path)
    }

    /// Made-up data never acts.
    pub fn without_actions_on_made_up_data(mut self) -> Self {
        for mode in [&mut self.cordon.mode, &mut self.reaper.mode] {
            if self.sampling.source == SourceName::Sim && *mode == Mode::Enforce {
                *mode = Mode::DryRun;
            }
        }
        self
    }
}
