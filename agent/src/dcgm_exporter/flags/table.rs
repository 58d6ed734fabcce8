//! Every flag of dcgm-exporter up to 4.9, and whether we support it.

#[derive(Clone, Copy, PartialEq)]
pub(super) enum FlagSupport {
    /// It works. The text is its help.
    Used(&'static str),
    /// It is accepted, and has no effect for this reason.
    Ignored(&'static str),
    /// The agent does not start with it, for this reason.
    Refused(&'static str),
}

use FlagSupport::*;

pub(super) struct ExporterFlag {
    /// The long one first.
    pub(super) names: &'static [&'static str],
    pub(super) variable: String,
    pub(super) is_switch: bool,
    pub(super) support: FlagSupport,
}

const SWITCH: bool = true;
const VALUE: bool = false;

const NO_DUMPS: FlagSupport = Ignored("nothing is dumped");
const NO_WATCHES: FlagSupport = Ignored("gpuwarden does not ask DCGM to keep a history");
const OUR_LIMITS: FlagSupport = Ignored("gpuwarden has limits of its own");
const ALWAYS: FlagSupport = Ignored("GPUs that come and go are always followed");
const NO_DCGM_LOG: FlagSupport = Ignored("DCGM's log is not passed on");

/// Each row has the flag's names, its variable, whether it is a switch, and our support for it.
/// In a variable, `*` stands for `DCGM_EXPORTER_`. If nothing follows it, the long name does.
#[rustfmt::skip]
const FLAGS: &[(&[&str], &str, bool, FlagSupport)] = &[
    (&["collectors", "f"], "*", VALUE, Used("The CSV file that lists the counters to serve")),
    (&["configmap-data", "m"], "*", VALUE, Used("NAMESPACE:NAME of a ConfigMap whose key `metrics` is that list")),
    (&["address", "a"], "*LISTEN", VALUE, Used("Where to listen [default: :9400]")),
    (&["web-config-file"], "*", VALUE, Used("The file that sets up TLS and basic authentication")),
    (&["collect-interval", "c"], "*INTERVAL", VALUE, Used("Milliseconds between the samples of clock events [default: 30000]")),
    (&["devices", "d"], "*DEVICES_STR", VALUE, Used("The devices to serve: g for GPUs, g:0,2-4 for some, i for MIG instances, g+i for both, or f for instances where there are any [default: f]")),
    (&["no-hostname", "n"], "*", SWITCH, Used("Leave out the label with the host's name")),
    (&["hostname-label"], "GPUWARDEN_HOSTNAME_LABEL", VALUE, Used("How to spell the host's label: Hostname or hostname [default: as the list's names suggest]")),
    (&["use-old-namespace", "o"], "*", SWITCH, Used("Use the label names of dcgm-exporter 1.x")),
    (&["replace-blanks-in-model-name", "rbmn"], "*", SWITCH, Used("Replace the spaces in modelName with hyphens")),
    (&["xid-count-window-size", "x"], "*", VALUE, Used("Milliseconds over which Xids are counted [default: 300000]")),
    (&["clock-events-count-window-size"], "*", VALUE, Used("Milliseconds over which clock events are counted [default: 300000]")),
    (&["remote-hostengine-info", "r"], "DCGM_REMOTE_HOSTENGINE_INFO", VALUE, Used("The address of this node's DCGM host engine, for the fields that NVML lacks")),
    (&["hpc-job-mapping-dir"], "DCGM_HPC_JOB_MAPPING_DIR", VALUE, Used("Take hpc_job from this folder, and not from the scheduler")),
    (&["kubernetes", "k"], "*", SWITCH, Used("Name each GPU's pod")),
    (&["pod-resources-kubelet-socket"], "DCGM_POD_RESOURCES_KUBELET_SOCKET", VALUE, Used("The kubelet's socket")),
    (&["nvidia-resource-names"], "NVIDIA_RESOURCE_NAMES", VALUE, Used("Further Kubernetes resource names that stand for GPUs")),
    (&["kubernetes-enable-pod-uid"], "*", SWITCH, Used("Add pod_uid")),
    (&["kubernetes-enable-pod-labels"], "*", SWITCH, Used("Add the pod's labels")),
    (&["kubernetes-pod-label-allowlist-regex"], "*", VALUE, Used("Add only the pod labels that match one of these patterns")),
    (&["kubernetes-virtual-gpus"], "KUBERNETES_VIRTUAL_GPUS", SWITCH, Used("Serve a series for each pod on a shared GPU")),
    (&["kubernetes-enable-dra"], "KUBERNETES_ENABLE_DRA", SWITCH, Used("Name the pods that claim GPUs through DRA")),
    (&["debug"], "*", SWITCH, Used("Log more")),
    (&["log-format"], "*", VALUE, Used("The format of the log: text or json")),

    (&["switch-devices", "s"], "*OTHER_DEVICES_STR", VALUE, Ignored("NVSwitches are not served")),
    (&["cpu-devices", "p"], "*CPU_DEVICES_STR", VALUE, Ignored("CPUs are not served")),
    (&["kubernetes-gpu-id-type"], "*", VALUE, Ignored("both kinds of id are always matched")),
    (&["enable-dcgm-log"], "*", SWITCH, NO_DCGM_LOG), (&["dcgm-log-level"], "*", VALUE, NO_DCGM_LOG),
    (&["dump-enabled"], "*", SWITCH, NO_DUMPS), (&["dump-compression"], "*", SWITCH, NO_DUMPS),
    (&["dump-directory"], "*", VALUE, NO_DUMPS), (&["dump-retention"], "*", VALUE, NO_DUMPS),
    (&["dump-min-interval"], "*", VALUE, NO_DUMPS), (&["dump-max-file-bytes"], "*", VALUE, NO_DUMPS),
    (&["dump-max-total-bytes"], "*", VALUE, NO_DUMPS), (&["dump-max-files"], "*", VALUE, NO_DUMPS),
    (&["disable-startup-validate"], "DISABLE_STARTUP_VALIDATE", SWITCH, Ignored("gpuwarden starts with no driver, and waits for one")),
    (&["enable-gpu-bind-unbind-watch"], "*", SWITCH, ALWAYS), (&["gpu-bind-unbind-poll-interval"], "*", VALUE, ALWAYS),
    (&["enable-pprof"], "*", SWITCH, Ignored("gpuwarden is not a Go program")),
    (&["enable-exporter-metrics"], "*", SWITCH, Ignored("gpuwarden is not a Go program")),
    (&["web-read-timeout"], "*", VALUE, OUR_LIMITS), (&["web-write-timeout"], "*", VALUE, OUR_LIMITS),
    (&["max-concurrent-scrapes"], "*", VALUE, OUR_LIMITS), (&["dcgm-cleanup-timeout"], "*", VALUE, OUR_LIMITS),
    (&["watch-max-keep-age"], "*", VALUE, NO_WATCHES), (&["watch-max-keep-samples"], "*", VALUE, NO_WATCHES),
    (&["hpc-job-mapping-max-file-bytes"], "DCGM_HPC_JOB_MAPPING_MAX_FILE_BYTES", VALUE, OUR_LIMITS),
    (&["hpc-job-mapping-max-job-id-bytes"], "DCGM_HPC_JOB_MAPPING_MAX_JOB_ID_BYTES", VALUE, OUR_LIMITS),
    (&["hpc-job-mapping-max-jobs-per-file"], "DCGM_HPC_JOB_MAPPING_MAX_JOBS_PER_FILE", VALUE, OUR_LIMITS),
    (&["container-runtime-socket"], "DCGM_CONTAINER_RUNTIME_SOCKET", VALUE, Ignored("gpuwarden does not use the container runtime")),
    (&["daemon-log-file"], "*", VALUE, Ignored("the log goes to stderr")),

    (&["config-file"], "*", VALUE, Refused("the YAML config is not read. Give its settings as flags, and its fields as a list with -f")),
    (&["fake-gpus"], "*USE_FAKE_GPUS", SWITCH, Refused("DCGM's fake GPUs cannot be read. GPUWARDEN_SOURCE=sim gives a simulated node")),
    (&["web-systemd-socket"], "*SYSTEMD_SOCKET", SWITCH, Refused("no socket is taken from systemd. Give the address with -a")),
    (&["container-labels"], "*", SWITCH, Refused("no container runtime is asked for names")),
    (&["daemon"], "*", SWITCH, Refused("gpuwarden stays in the foreground. Run it as a service")),
];

pub(super) fn all() -> impl Iterator<Item = ExporterFlag> {
    FLAGS.iter().map(|&(names, variable, is_switch, support)| {
        let variable = match variable.strip_prefix('*') {
            Some("") => format!("DCGM_EXPORTER_{}", names[0].to_uppercase().replace('-', "_")),
            Some(rest) => format!("DCGM_EXPORTER_{rest}"),
            None => variable.into(),
        };
        ExporterFlag { names, variable, is_switch, support }
    })
}

impl ExporterFlag {
    pub(super) fn long_name(&self) -> &'static str {
        self.names[0]
    }

    fn help(&self) -> String {
        let with_dashes =
            |name: &&str| if name.len() == 1 { format!("-{name}") } else { format!("--{name}") };
        let names = Vec::from_iter(self.names.iter().map(with_dashes)).join(", ");
        let value = if self.is_switch { "" } else { " VALUE" };
        let description = match self.support {
            Used(help) => help.into(),
            Ignored(reason) => format!("Ignored: {reason}"),
            Refused(reason) => format!("Refused: {reason}"),
        };
        format!("  {names}{value}  ${}\n      {description}\n", self.variable)
    }
}

pub(super) fn help() -> String {
    let flags: String = all().map(|flag| flag.help()).collect();
    format!(
        "Serves dcgm-exporter's series, from NVML. It never cordons a node or ends a job.\n\n\
         Usage: gpuwarden dcgm-exporter [FLAGS]\n\n{flags}"
    )
}
