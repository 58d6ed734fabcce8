//! Says what the port leaves out for callers without credentials, and how to get it back.

use gpuwarden_config::{Config, SourceName};
use gpuwarden_model::allocation::AllocationSource;
use gpuwarden_schedulers::detect_scheduler;
use gpuwarden_schedulers::slurm;

use super::Check;
use crate::export::Access;

const GET_NAMES_BACK: &str = "To get them back, set basic_auth_users or client certificates in server.web_config, and give Prometheus its credentials";

pub(super) fn check(config: &Config) -> std::io::Result<Check> {
    let check = |found: &str| Check::fine("privacy", found);
    let access = match Access::load(config.server.web_config.as_deref()) {
        Ok(access) => access,
        Err(error) => {
            return Ok(check(&error.to_string())
                .fix("Correct server.web_config, or run this as the agent's user"));
        }
    };
    if access.needs_credentials() {
        return Ok(check("the port needs credentials, and leaves nothing out"));
    }
    let has_slurm = config.sampling.source != SourceName::Sim
        && detect_scheduler(config) == Some(AllocationSource::Slurm);
    let hides_names =
        if has_slurm { gpuwarden_net::runtime()?.block_on(slurm::hides_jobs()) } else { Ok(false) };
    Ok(match hides_names {
        Ok(false) => check(
            "without credentials, the port leaves out jobs' comments, cgroup paths and past jobs",
        ),
        Ok(true) => check(
            "Slurm has PrivateData=jobs, so without credentials the port and its metrics leave out users and job names",
        )
        .note(GET_NAMES_BACK),
        Err(problem) => check(&format!(
            "until Slurm has told the agent its PrivateData, the port and its metrics leave out users and job names ({})",
            problem.found
        ))
        .note(format!("{GET_NAMES_BACK}. Or make `scontrol show config` work")),
    })
}
