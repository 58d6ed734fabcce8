//! Turns dcgm-exporter's command line into an exporter, and into the settings of the agent behind it.

mod given;
mod table;

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Context;
use gpuwarden_config::dcgm_exporter::HostLabel;
use gpuwarden_config::{Config, Mode, SchedulerName, is_host_engine, parse_address};
use gpuwarden_model::allocation::AllocationSource;
use gpuwarden_schedulers::detect_scheduler;
use gpuwarden_schedulers::kubernetes::api::{connect, in_time};
use gpuwarden_schedulers::kubernetes::containers::Wanted;
use k8s_openapi::api::core::v1::ConfigMap;
use regex_lite::Regex;

use self::given::Given;
use super::list::{List, Origin};
use super::{Exporter, Pods, Style};

pub(crate) enum Request {
    Print(String),
    Serve(Box<Flags>),
}

pub(crate) struct Flags {
    pub(crate) logs_json: bool,
    pub(crate) is_verbose: bool,
    /// A line for the log about each.
    pub(crate) ignored: Vec<String>,
    style: Style,
    list: Origin,
    /// Its namespace and its name.
    config_map: Option<(String, String)>,
    listen: SocketAddr,
    web_config: Option<PathBuf>,
    host_engine: Option<String>,
    job_mapping_dir: Option<PathBuf>,
}

fn pods(given: &Given) -> Result<Pods, String> {
    let allowlist = "kubernetes-pod-label-allowlist-regex";
    let pattern = |text| {
        Regex::new(text).map_err(|error| format!("--{allowlist} cannot have {text:?}: {error}"))
    };
    let patterns = given.list(allowlist).map(pattern).collect::<Result<_, _>>()?;
    let [with_uid, with_labels, are_virtual, claims] =
        ["enable-pod-uid", "enable-pod-labels", "virtual-gpus", "enable-dra"]
            .map(|own| given.has(&format!("kubernetes-{own}")));
    let resources = given.list("nvidia-resource-names").map(String::from).collect();
    Ok(Pods {
        socket: given
            .parsed("pod-resources-kubelet-socket")?
            .unwrap_or(Config::default().host.kubelet_socket),
        wanted: Wanted { resources, metadata: with_uid || with_labels || are_virtual, claims },
        with_uid,
        with_labels: with_labels.then_some(patterns),
        are_virtual,
    })
}

fn style(given: &Given) -> Result<Style, String> {
    let span = |name, default| {
        let parse = |text: &str| {
            text.parse::<u32>()
                .ok()
                .filter(|&own| own > 0)
                .ok_or("expected milliseconds, from 1 up")
        };
        Ok::<_, String>(
            given.with(name, parse)?.map_or(default, |own| Duration::from_millis(own.into())),
        )
    };
    let usual = Style::default();
    Ok(Style {
        stands_alone: true,
        devices: given.parsed("devices")?.unwrap_or_default(),
        interval: span("collect-interval", usual.interval)?,
        xid_window: span("xid-count-window-size", usual.xid_window)?,
        clock_window: span("clock-events-count-window-size", usual.clock_window)?,
        host_label: given
            .with("hostname-label", |text| serde_json::from_value::<HostLabel>(text.into()))?,
        has_no_hostname: given.has("no-hostname"),
        has_old_labels: given.has("use-old-namespace"),
        replaces_blanks: given.has("replace-blanks-in-model-name"),
        pods: given.has("kubernetes").then(|| pods(given)).transpose()?,
    })
}

impl Flags {
    /// A flag overrides its variable.
    pub(crate) fn parse(
        arguments: &[String],
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Request, String> {
        let asks = |names: [&str; 2]| {
            arguments
                .iter()
                .any(|own| own.starts_with('-') && names.contains(&own.trim_start_matches('-')))
        };
        if asks(["help", "h"]) {
            return Ok(Request::Print(table::help()));
        } else if asks(["version", "v"]) {
            return Ok(Request::Print(format!(
                "gpuwarden {} as dcgm-exporter",
                env!("CARGO_PKG_VERSION")
            )));
        }
        let (given, ignored) = Given::read(arguments, variable)?;
        let address = |text: &str| {
            parse_address(text).or_else(|error| {
                text.to_socket_addrs().ok().and_then(|mut all| all.next()).ok_or(error)
            })
        };
        let format = |text: &str| {
            ["text", "json"]
                .contains(&text)
                .then_some(text == "json")
                .ok_or("expected text or json")
        };
        let config_map = |text: &str| match text.split_once(':') {
            Some((namespace, name)) => Ok(Some((namespace.into(), name.into()))),
            None => (text == "none").then_some(None).ok_or("expected NAMESPACE:NAME"),
        };
        let host_engine = |text: &str| {
            let text = text.strip_prefix("tcp://").unwrap_or(text);
            is_host_engine(text)
                .then(|| text.to_owned())
                .ok_or("expected HOST:PORT, or a socket's path")
        };
        Ok(Request::Serve(Box::new(Self {
            logs_json: given.with("log-format", format)?.unwrap_or(false),
            is_verbose: given.has("debug"),
            ignored,
            style: style(&given)?,
            list: Origin::of_flag(given.text("collectors")),
            config_map: given.with("configmap-data", config_map)?.flatten(),
            listen: given.with("address", address)?.map_or_else(|| parse_address(":9400"), Ok)?,
            web_config: given.parsed("web-config-file")?,
            host_engine: given.with("remote-hostengine-info", host_engine)?,
            job_mapping_dir: given.parsed("hpc-job-mapping-dir")?,
        })))
    }

    pub(crate) fn exporter(&self, config: &Config) -> anyhow::Result<Rc<Exporter>> {
        let host_label = self.style.host_label.or(config.dcgm_exporter.hostname_label);
        let style = Style { host_label, ..self.style.clone() };
        let Some((namespace, name)) = &self.config_map else {
            return Ok(Exporter::new(style, List::load(self.list.clone())?));
        };
        let read = async {
            let map: ConfigMap =
                in_time(kube::Api::namespaced(connect().await?, namespace).get(name)).await?;
            map.data.unwrap_or_default().remove("metrics").context("it has no key `metrics`")
        };
        let text = gpuwarden_net::runtime()?
            .block_on(read)
            .with_context(|| format!("cannot read the ConfigMap {namespace}:{name}"))?;
        Ok(Exporter::new(
            style,
            List::load(Origin::Text(format!("{namespace}:{name}").into(), text))?,
        ))
    }

    /// Of our own settings, those of the host and of sampling still hold.
    pub(crate) fn apply(&self, mut config: Config, exporter: &Exporter) -> Config {
        (config.cordon.mode, config.reaper.mode, config.cost) =
            (Mode::Off, Mode::Off, Default::default());
        (config.state.is_off, config.server.job_socket) = (true, None);
        (config.server.listen, config.server.web_config) = (self.listen, self.web_config.clone());
        config.sampling.history = Duration::from_mins(1);
        config.dcgm.host_engine = self.host_engine.clone().or(config.dcgm.host_engine);
        config.dcgm.profiling =
            exporter.list.borrow().rows.iter().any(|row| row.field.is_profiled());
        config.dcgm.on_demand = true;
        config.owners.job_mapping_dir =
            self.job_mapping_dir.clone().or(config.owners.job_mapping_dir);
        // Pods come from the kubelet alone, since dcgm-exporter's pod may have no account.
        if detect_scheduler(&config) == Some(AllocationSource::Kubernetes) {
            config.owners.scheduler = SchedulerName::None;
        }
        config
    }
}
