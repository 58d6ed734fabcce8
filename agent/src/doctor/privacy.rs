//! Says what the port leaves out for callers without credentials, and how to get it back.

use gpuwarden_config::{Config, SourceName};
use gpuwarden_model::allocation::AllocationSource;
use gpuwarden_schedulers::{detect_scheduler, slurm};

use super::check::Check;
use crate::http::PortAccess;

const HOW_TO_SHOW_NAMES: &str = "To serve them, set basic_auth_users or client certificates in server.web_config, and give Prometheus its credentials";

pub(super) fn check(config: &Config) -> std::io::Result<Check> {
    let check = |found: &str| Check::new("privacy", found);
    let access = match PortAccess::load(config.server.web_config.as_deref()) {
        Ok(access) => access,
        Err(error) => {
            return Ok(check(&error.to_string())
                .with_fix("Correct server.web_config, or run this as the agent's user"));
        }
    };
    if access.needs_credentials() {
        return Ok(check("the port needs credentials, and leaves nothing out"));
    }

    let has_slurm = config.sampling.source != SourceName::Sim
        && detect_scheduler(config) == Some(AllocationSource::Slurm);
    let hides_names =
        if has_slurm { gpuwarden_net::runtime()?.block_on(slurm::hides_jobs()) } else { Ok(false) };

    match hides_names {
        Ok(false) => Ok(check(
            "the port needs no credentials, so it leaves out jobs' comments, cgroup paths and past jobs",
        )),
        Ok(true) => {
            let found = "Slurm has PrivateData=jobs and the port needs no credentials, so the port \
                         and its metrics leave out users and job names";
            Ok(check(found).with_note(HOW_TO_SHOW_NAMES))
        }
        Err(problem) => {
            let found = format!(
                "the agent cannot read Slurm's PrivateData, so the port and its metrics leave out \
                 users and job names ({})",
                problem.found
            );
            let advice = format!("{HOW_TO_SHOW_NAMES}. Or make `scontrol show config` work");
            Ok(check(&found).with_note(advice))
        }
    }
}
