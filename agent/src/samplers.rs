//! The sampler that the settings ask for, and beside it one for what that source lacks.

use std::time::{Duration, Instant};

use gpuwarden_config::{Config, SourceName};
use gpuwarden_engine::DriverRole;
use gpuwarden_sampler::{Clock, DcgmOptions, Fields, Notice, Options, Sampler, Source, StuckCall};

/// Nothing that a supplement reads changes faster.
const SUPPLEMENT_INTERVAL: Duration = Duration::from_secs(1);

/// DCGM has no list of processes, and remembers only the last Xid. NVML has no profiling counters
/// before Hopper.
pub(crate) fn supplement(config: &Config) -> Option<SourceName> {
    match config.sampling.source {
        SourceName::Nvml => {
            (config.dcgm.profiling || config.dcgm.on_demand).then_some(SourceName::Dcgm)
        }
        SourceName::Dcgm => Some(SourceName::Nvml),
        SourceName::Sim => None,
    }
}

/// What a supplement is there for.
pub(crate) fn adds(supplement: SourceName) -> &'static str {
    match supplement {
        SourceName::Dcgm => "profiling counters from DCGM",
        _ => "processes and Xid events from NVML",
    }
}

/// They share no thread, so that neither library can hold up the other.
pub(crate) struct Samplers(Vec<Sampler>);

impl Samplers {
    pub(crate) fn start(
        config: &Config,
        clock: Clock,
        paused: bool,
        fields: &Fields,
        notify: impl Fn(DriverRole, Notice) + Clone + Send + 'static,
    ) -> std::io::Result<Self> {
        let start = |(role, name)| {
            let mut options = Options::new(source(name, config), config.sampling.interval);
            (options.driver_budget, options.paused) = (config.sampling.driver_budget, paused);
            options.give_up_after = config.sampling.stale_after;
            options.driver_roots.clone_from(&config.host.driver_roots);
            options.fields = fields.clone();
            if role == DriverRole::Supplement {
                options.paused |= name == SourceName::Dcgm && config.dcgm.on_demand;
                (options.supplement, options.interval) =
                    (true, options.interval.max(SUPPLEMENT_INTERVAL));
            }
            let notify = notify.clone();
            Sampler::start(options, clock, move |notice| notify(role, notice))
        };
        let supplement = supplement(config).map(|name| (DriverRole::Supplement, name));
        let all = [(DriverRole::Main, config.sampling.source)].into_iter().chain(supplement);
        all.map(start).collect::<Result<_, _>>().map(Self)
    }

    pub(crate) fn pause(&self) {
        self.0.iter().for_each(Sampler::pause);
    }

    pub(crate) fn resume(&self) {
        self.0.iter().for_each(Sampler::resume);
    }

    pub(crate) fn hold_driver(&self) -> bool {
        self.0.iter().any(Sampler::holds_driver)
    }

    pub(crate) fn stuck_calls(&self, after: Duration) -> Vec<StuckCall> {
        self.0.iter().flat_map(|sampler| sampler.stuck_calls(after)).collect()
    }

    /// False if a call is still stuck after `patience`.
    pub(crate) fn stop(&self, patience: Duration) -> bool {
        let began = Instant::now();
        self.0.iter().for_each(|sampler| _ = sampler.stop(Duration::ZERO));
        self.0
            .iter()
            .for_each(|sampler| _ = sampler.stop(patience.saturating_sub(began.elapsed())));
        !self.hold_driver()
    }
}

fn source(name: SourceName, config: &Config) -> Source {
    let mut dcgm = DcgmOptions::default();
    (dcgm.host_engine, dcgm.profiling) = (config.dcgm.host_engine.clone(), config.dcgm.profiling);
    match name {
        SourceName::Nvml => Source::Nvml,
        SourceName::Dcgm => Source::Dcgm(dcgm),
        SourceName::Sim => Source::Sim,
    }
}
