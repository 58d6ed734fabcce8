//! dcgm-exporter's flags, counter lists, names and labels. The rest of the agent knows all this only
//! as an `ExtraExporter`.

mod background;
mod counter_list;
mod devices;
mod events;
mod exported_device;
mod exporter;
mod fields;
mod flags;
mod labels;
mod options;
mod pods;
mod render;

use std::rc::Rc;

use gpuwarden_config::dcgm_exporter::DcgmExporterSettings;
use gpuwarden_config::{Config, ConfigError, SourceName};
use gpuwarden_model::allocation::AllocationSource;
use gpuwarden_schedulers::detect_scheduler;
use gpuwarden_schedulers::kubernetes::containers::ContainerOptions;

use self::counter_list::{CounterList, ListOrigin};
use self::exporter::DcgmExporter;
pub(crate) use self::flags::{ExporterCommand, ExporterFlags};
use self::options::{ExporterOptions, PodOptions};
use crate::http::ExtraExporter;

fn configured_list(settings: &DcgmExporterSettings) -> Result<Option<CounterList>, ConfigError> {
    let file = settings.counters.clone().map(ListOrigin::File);
    let built_in = settings.names.map(ListOrigin::BuiltIn);
    file.or(built_in).map(CounterList::load).transpose()
}

/// Checks that the configured counter list can be read.
pub(crate) fn check(config: &Config) -> Result<(), ConfigError> {
    configured_list(&config.dcgm_exporter)?;
    Ok(())
}

/// The exporter that serves dcgm-exporter's series next to ours, if the settings ask for one.
pub(crate) fn from_config(config: &Config) -> anyhow::Result<Option<Rc<dyn ExtraExporter>>> {
    let Some(list) = configured_list(&config.dcgm_exporter)? else { return Ok(None) };
    let has_pods = config.sampling.source != SourceName::Sim
        && detect_scheduler(config) == Some(AllocationSource::Kubernetes);
    let pods = has_pods.then(|| PodOptions {
        kubelet_socket: config.host.kubelet_socket.clone(),
        wanted: ContainerOptions { claims: true, ..ContainerOptions::default() },
        ..PodOptions::default()
    });
    let host_label = config.dcgm_exporter.hostname_label;
    let options = ExporterOptions { host_label, pods, ..ExporterOptions::default() };
    Ok(Some(DcgmExporter::new(options, list)))
}
