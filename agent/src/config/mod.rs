//! The settings, their defaults and their limits.

mod file;
mod values;

use std::net::{Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use humantime::format_duration;
use serde::Deserialize;

pub(crate) use self::file::{ConfigError, SYSTEM_FILE, load, locate};
pub(crate) use self::values::parse_address;
use self::values::{address, duration, is_host_engine};
use crate::engine::MAX_ACTIVITY_GAP;

/// The commented defaults.
pub(crate) const DEFAULT_FILE: &str = include_str!("default.toml");
pub(crate) const DEFAULT_PORT: u16 = 9488;

macro_rules! sections {
    ($($section:ident { $($(#[$attribute:meta])* $key:ident: $type:ty = $default:expr,)* })*) => {$(
        #[derive(Clone, Debug, PartialEq, Deserialize)]
        #[serde(default, deny_unknown_fields, expecting = "a table of settings")]
        pub(crate) struct $section {
            $($(#[$attribute])* pub(crate) $key: $type,)*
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
        server: Server = Server::default(),
        sampling: Sampling = Sampling::default(),
        dcgm: Dcgm = Dcgm::default(),
        host: Host = Host::default(),
        state: State = State::default(),
        owners: Owners = Owners::default(),
        idle: Idle = Idle::default(),
        health: Health = Health::default(),
    }
    Server {
        #[serde(deserialize_with = "address")]
        listen: SocketAddr = (Ipv6Addr::UNSPECIFIED, DEFAULT_PORT).into(),
        max_connections: usize = 128,
        #[serde(deserialize_with = "duration")]
        header_timeout: Duration = Duration::from_secs(5),
        #[serde(deserialize_with = "duration")]
        idle_timeout: Duration = Duration::from_mins(2),
    }
    Sampling {
        source: SourceName = SourceName::Nvml,
        #[serde(deserialize_with = "duration")]
        interval: Duration = Duration::from_millis(100),
        #[serde(deserialize_with = "duration")]
        window: Duration = Duration::from_secs(60),
        #[serde(deserialize_with = "duration")]
        stale_after: Duration = Duration::from_secs(5),
        driver_budget: f64 = 0.05,
    }
    Dcgm {
        host_engine: Option<String> = None,
        profiling: bool = false,
    }
    Host {
        node_name: Option<String> = None,
        proc: PathBuf = "/proc".into(),
        kernel_log: PathBuf = "/dev/kmsg".into(),
    }
    State {
        dir: Option<PathBuf> = None,
    }
    Owners {
        trust_nested_slurm: bool = false,
    }
    Idle {
        #[serde(deserialize_with = "duration")]
        after: Duration = Duration::from_hours(1),
        threshold: f64 = 0.01,
    }
    Health {
        #[serde(deserialize_with = "duration")]
        ecc_window: Duration = Duration::from_mins(1),
        ecc_corrected_warning: u64 = 10,
        ecc_corrected_critical: u64 = 1000,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(crate) enum SourceName {
    /// NVIDIA's driver
    Nvml,
    /// DCGM, inside the agent or through dcgm.host_engine
    Dcgm,
    /// A simulated node
    Sim,
}

impl SourceName {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Nvml => "nvml",
            Self::Dcgm => "dcgm",
            Self::Sim => "sim",
        }
    }
}

/// The keys at fault, the likeliest first, and what is wrong.
type Invalid = (&'static [&'static str], String);

fn require(holds: bool, keys: &'static [&'static str], message: &str) -> Result<(), Invalid> {
    if holds { Ok(()) } else { Err((keys, message.into())) }
}

fn within(
    value: Duration,
    range: RangeInclusive<Duration>,
    keys: &'static [&'static str],
) -> Result<(), Invalid> {
    let [value_text, low, high] = [value, *range.start(), *range.end()].map(format_duration);
    require(range.contains(&value), keys, &format!("{value_text} is not between {low} and {high}"))
}

impl Config {
    fn validate(&self) -> Result<(), Invalid> {
        let Self { server, sampling, dcgm, host, state, idle, health, .. } = self;
        let (ms, hours) = (Duration::from_millis, Duration::from_hours);
        within(server.header_timeout, ms(100)..=hours(1), &["server.header_timeout"])?;
        within(server.idle_timeout, ms(100)..=hours(1), &["server.idle_timeout"])?;
        within(sampling.interval, ms(10)..=ms(10_000), &["sampling.interval"])?;
        within(sampling.window, sampling.interval..=Duration::from_mins(15), &["sampling.window"])?;
        within(sampling.stale_after, ms(100)..=hours(1), &["sampling.stale_after"])?;
        within(idle.after, ms(100)..=hours(30 * 24), &["idle.after"])?;
        within(health.ecc_window, ms(1_000)..=hours(1), &["health.ecc_window"])?;
        require(
            (1..=10_000).contains(&server.max_connections),
            &["server.max_connections"],
            "must be between 1 and 10000",
        )?;
        require(
            (0.001..=1.0).contains(&sampling.driver_budget),
            &["sampling.driver_budget"],
            "must be a ratio between 0.001 and 1, as in 0.05 for 5%",
        )?;
        require(
            dcgm.host_engine.as_deref().is_none_or(is_host_engine),
            &["dcgm.host_engine"],
            "must be like \"localhost:5555\", \"[::1]:5555\" or \"/run/nvidia-dcgm.sock\"",
        )?;
        require(!host.proc.as_os_str().is_empty(), &["host.proc"], "must not be empty")?;
        require(state.dir != Some(PathBuf::new()), &["state.dir"], "must not be empty")?;
        require(
            idle.threshold > 0.0 && idle.threshold <= 1.0,
            &["idle.threshold"],
            "must be a ratio above 0 and at most 1, as in 0.05 for 5%",
        )?;
        require(
            health.ecc_corrected_warning > 0,
            &["health.ecc_corrected_warning"],
            "must be at least 1",
        )?;
        require(
            health.ecc_corrected_warning <= health.ecc_corrected_critical,
            &["health.ecc_corrected_critical", "health.ecc_corrected_warning"],
            "ecc_corrected_warning must not be above ecc_corrected_critical",
        )
    }

    /// What is allowed, but may not be meant.
    pub(crate) fn caution(&self) -> Option<&'static str> {
        (self.sampling.interval > MAX_ACTIVITY_GAP).then_some(
            "sampling.interval is over a second, which is too coarse to ever call a GPU idle",
        )
    }

    /// Takes from `new` what can change while the agent runs, and names the rest that differs.
    pub(crate) fn reload(&mut self, new: Self) -> Vec<&'static str> {
        let fixed = [
            ("server", self.server != new.server),
            ("sampling.source", self.sampling.source != new.sampling.source),
            ("sampling.interval", self.sampling.interval != new.sampling.interval),
            ("sampling.driver_budget", self.sampling.driver_budget != new.sampling.driver_budget),
            ("dcgm", self.dcgm != new.dcgm),
            ("host", self.host != new.host),
            ("state", self.state != new.state),
        ];
        self.sampling.window = new.sampling.window;
        self.sampling.stale_after = new.sampling.stale_after;
        (self.owners, self.idle, self.health) = (new.owners, new.idle, new.health);
        fixed.into_iter().filter_map(|(name, differs)| differs.then_some(name)).collect()
    }

    /// The simulator's GPUs are in no kernel's log.
    pub(crate) fn kernel_log(&self) -> Option<&Path> {
        let path = &*self.host.kernel_log;
        (self.sampling.source != SourceName::Sim && !path.as_os_str().is_empty()).then_some(path)
    }

    pub(crate) fn node_name(&self) -> String {
        let from_environment = || std::env::var("NODE_NAME").ok().filter(|name| !name.is_empty());
        self.host.node_name.clone().or_else(from_environment).unwrap_or_else(|| {
            nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
        })
    }

    pub(crate) fn state_dir(&self) -> PathBuf {
        let of_user = || {
            let xdg =
                std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|p| p.is_absolute());
            xdg.or_else(|| Some(std::env::home_dir()?.join(".local/state")))
        };
        self.state.dir.clone().unwrap_or_else(|| {
            let base = if nix::unistd::geteuid().is_root() { None } else { of_user() };
            base.unwrap_or_else(|| "/var/lib".into()).join("gpuwarden")
        })
    }
}
