//! Each kind of finding: when it holds, its evidence and its fix.

use gpuwarden_model::allocation::JobDetails;
use gpuwarden_model::finding::{Finding, LIKELY_OOM};
use gpuwarden_model::format::{gibibytes, percent, span};
use gpuwarden_model::job::SchedulerKind;

use super::track::{Track, Work};
use super::{Glance, Place, mig};
use crate::activity::Activity;

/// These stay in the report when they are over. The others are of the whole job, which can mend.
pub(super) const EPISODES: [&str; 3] = ["abandoned", "stuck", LIKELY_OOM];

const SERVICES: [&str; 4] = ["Deployment", "ReplicaSet", "StatefulSet", "DaemonSet"];
const NOTEBOOKS: [&str; 3] = ["jupyter", "notebook", "sys/dashboard"];

/// Creating a context is a moment's activity. Work lasts this share of `findings.after`, or of
/// what the job's busiest GPU has done.
const LEAST_WORK: f64 = 0.05;

/// Fewer bursts than either of these are phases, and no rhythm.
const LEAST_BURSTS: f64 = 5.0;
const LEAST_BURSTS_PER_SECOND: f64 = 1.0 / 120.0;

type Seen<'a> = (&'a Place<'a>, &'a Track);

fn finding(kind: &str, evidence: String, fix: impl Into<String>, gpu_seconds: f64) -> Finding {
    Finding {
        kind: kind.into(),
        evidence,
        fix: fix.into(),
        gpu_hours: gpu_seconds / 3_600.0,
        profile: None,
    }
}

fn sum(seen: &[Seen], value: impl Fn(&Seen) -> f64) -> f64 {
    seen.iter().map(value).sum()
}

fn gpus(count: usize) -> String {
    format!("{count} GPU{}", if count == 1 { "" } else { "s" })
}

fn is_interactive(details: &JobDetails) -> bool {
    let names = [&details.name, &details.pod_name, &details.workload_kind];
    let is_notebook = |name: &String| NOTEBOOKS.iter().any(|own| name.to_lowercase().contains(own));
    details.interactive.unwrap_or(false) || names.into_iter().flatten().any(is_notebook)
}

impl Glance<'_> {
    fn is_service(&self) -> bool {
        let kind = self.details.workload_kind.as_deref();
        (self.job.scheduler == SchedulerKind::Systemd && self.job.id.ends_with(".service"))
            || kind.is_some_and(|own| SERVICES.contains(&own))
    }

    /// How to ask for that many GPUs, or instances of that profile.
    fn request(&self, count: usize, profile: Option<&str>) -> String {
        match (self.job.scheduler, profile) {
            (SchedulerKind::Slurm, None) => format!("--gres=gpu:{count}"),
            (SchedulerKind::Slurm, Some(profile)) => format!("--gres=gpu:{profile}:{count}"),
            (SchedulerKind::Kubernetes, None) => format!("nvidia.com/gpu: {count}"),
            (SchedulerKind::Kubernetes, Some(profile)) => {
                format!("nvidia.com/mig-{profile}: {count}")
            }
            (_, None) => gpus(count),
            (_, Some(profile)) => format!("{count} × {profile}"),
        }
    }
}

pub(super) fn find(job: &Glance, seen: &[Seen]) -> Vec<Finding> {
    let has_worked = |(_, track): &Seen| track.work.seconds >= job.rules.after.as_secs_f64() / 2.0;
    let working: Vec<_> = seen.iter().copied().filter(has_worked).collect();
    let of_now =
        [no_gpu_use, unused_gpus, abandoned, stuck].into_iter().filter(|_| job.idleness.is_some());
    let of_work = [low_use, input_bound, imbalanced].into_iter().filter(|_| !working.is_empty());
    of_now
        .filter_map(|rule| rule(job, seen))
        .chain(of_work.filter_map(|rule| rule(job, &working)))
        .collect()
}

fn no_gpu_use(job: &Glance, seen: &[Seen]) -> Option<Finding> {
    let is_untouched = |(place, track): &Seen| {
        place.allocated
            && !track.has_had_process
            && track.active == 0.0
            && track.listed >= job.rules.after.as_secs_f64()
    };
    let listed = seen.iter().map(|(_, track)| track.listed).reduce(f64::min)?;
    seen.iter().all(is_untouched).then(|| {
        finding(
            "no_gpu_use",
            format!("held {}, and started no process there in {}", gpus(seen.len()), span(listed)),
            "ask for no GPU if this is CPU work, or see why it has not started",
            sum(seen, |(_, track)| track.share * track.listed),
        )
    })
}

fn unused_gpus(job: &Glance, seen: &[Seen]) -> Option<Finding> {
    let most = seen.iter().map(|(_, track)| track.active).fold(0.0, f64::max);
    // One that has done its part and waits, as for an evaluation on the first, is needed.
    let is_left = |(place, track): &Seen| {
        place.allocated
            && place.activity == Activity::Inactive
            && place.stretch >= job.rules.after
            && track.active <= LEAST_WORK * most
    };
    let (left, used): (Vec<Seen>, Vec<Seen>) = seen.iter().copied().partition(is_left);
    let works =
        used.iter().any(|(_, track)| track.work.seconds >= job.rules.after.as_secs_f64() / 2.0);
    let profile = used.first()?.0.gpu.mig.as_ref().and_then(|mig| mig.profile.as_deref());
    (works && !left.is_empty()).then(|| {
        finding(
            "unused_gpus",
            format!("held {}, used {}", gpus(seen.len()), used.len()),
            format!("ask for {}", job.request(used.len(), profile)),
            sum(&left, |(place, track)| track.share * place.stretch.as_secs_f64()),
        )
    })
}

fn idle_seconds(job: &Glance) -> Option<f64> {
    job.idleness.filter(|own| own.idle).map(|own| own.inactive_for.as_secs_f64())
}

fn abandoned(job: &Glance, seen: &[Seen]) -> Option<Finding> {
    let idle = idle_seconds(job).filter(|_| is_interactive(job.details))?;
    Some(finding(
        "abandoned",
        format!("an interactive job that has done no GPU work for {}", span(idle)),
        "end it when you leave, or start it with a time limit",
        sum(seen, |(_, track)| track.share * idle),
    ))
}

fn stuck(job: &Glance, seen: &[Seen]) -> Option<Finding> {
    let bytes = sum(seen, |(place, _)| place.memory_bytes.unwrap_or(0) as f64);
    let was_busy =
        seen.iter().any(|(_, track)| track.active >= LEAST_WORK * job.rules.after.as_secs_f64());
    if job.is_service() || !was_busy || bytes == 0.0 {
        return None;
    }
    // The ranks that wait for a dead one spin, and that one rests.
    let spins = |(place, track): &Seen| track.stalled > 0.0 && !place.is_shared;
    let is_hung = seen.iter().any(spins)
        && seen.iter().all(|own| spins(own) || own.0.activity == Activity::Inactive);
    let (state, seconds) = match idle_seconds(job).filter(|_| !is_interactive(job.details)) {
        Some(idle) => (
            format!("has done no GPU work for {}", span(idle)),
            sum(seen, |(_, track)| track.share * idle),
        ),
        None if is_hung => (
            "spins with no memory traffic, as in a hung collective".into(),
            sum(seen, |(_, track)| track.share * track.stalled),
        ),
        None => return None,
    };
    Some(finding(
        "stuck",
        format!("was busy, still holds {}, and {state}", gibibytes(bytes)),
        "look for a deadlock or a dead worker, and have it exit when it is done",
        seconds,
    ))
}

/// `oversized` or `underused`.
fn low_use(job: &Glance, working: &[Seen]) -> Option<Finding> {
    let utilization = sum(working, |own| own.1.work.busy) / sum(working, |own| own.1.work.seconds);
    let memory = working.iter().map(|(_, track)| track.peak_bytes.zip(track.total_bytes));
    let (peak, total) =
        memory.collect::<Option<Vec<_>>>()?.into_iter().max_by(|a, b| a.0.total_cmp(&b.0))?;
    if utilization >= job.rules.low_utilization {
        return None;
    }
    let evidence = format!(
        "averages {} utilization, and peaks at {} of {}",
        percent(utilization),
        gibibytes(peak),
        gibibytes(total)
    );
    let seconds = sum(working, |(_, track)| track.share * (track.work.seconds - track.work.busy));
    if peak >= job.rules.low_memory * total {
        let fix = "profile it: larger batches, mixed precision or fewer synchronizations may help";
        return Some(finding("underused", evidence, fix, seconds));
    }
    let gpu = working[0].0.gpu;
    let profile =
        gpu.info.model.as_ref().and_then(|model| mig::smallest(model, total, peak, utilization));
    let fix = match (&gpu.mig, &profile) {
        (Some(mig), _) if mig.slices == Some(1) => {
            "run several such tasks on the one instance".into()
        }
        (Some(_), _) => "ask for a smaller MIG profile".into(),
        (None, Some(profile)) => format!(
            "it fits a {profile} MIG instance: ask for {}",
            job.request(working.len(), Some(profile))
        ),
        (None, None) => {
            "ask for a smaller or a shared GPU, or run several such tasks on this one".into()
        }
    };
    Some(Finding {
        profile: profile.filter(|_| gpu.mig.is_none()),
        ..finding("oversized", evidence, fix, seconds)
    })
}

fn input_bound(job: &Glance, working: &[Seen]) -> Option<Finding> {
    let seconds = sum(working, |own| own.1.work.seconds);
    let (waiting, bursts) =
        (sum(working, |own| own.1.work.waiting), sum(working, |own| own.1.work.bursts));
    let alternates =
        bursts >= (LEAST_BURSTS * working.len() as f64).max(LEAST_BURSTS_PER_SECOND * seconds);
    (!job.is_service() && alternates && waiting > job.rules.waiting_share * seconds).then(|| finding(
        "input_bound",
        format!("works in a burst every {}, and waits {} of the time", span(seconds / bursts), percent(waiting / seconds)),
        "give the data loader more workers and CPUs, prefetch, or copy the data to a local disk",
        sum(working, |(_, track)| track.share * track.work.waiting),
    ))
}

fn imbalanced(job: &Glance, working: &[Seen]) -> Option<Finding> {
    let first = working[0].0.gpu;
    if working
        .iter()
        .any(|(own, _)| own.gpu.mig.is_some() || own.gpu.info.model != first.info.model)
    {
        return None;
    }
    // The GPU with the least of a measure, that value, and the next GPU's.
    let lowest = |measure: fn(&Work) -> f64| {
        let mut all: Vec<_> = working
            .iter()
            .map(|(place, track)| (place.gpu.info.index, measure(&track.work)))
            .collect();
        all.sort_by(|a, b| a.1.total_cmp(&b.1));
        let &[(index, own), (_, next), ..] = &all[..] else { return None };
        let is_known = all.iter().all(|own| own.1.is_finite());
        (is_known && own < next * (1.0 - job.rules.imbalance)).then_some((index, own, next))
    };
    let hardware = "tell the cluster's operators, since its cooling or its power may be at fault";
    let (evidence, fix, loss) = if let Some((gpu, own, next)) =
        lowest(|own| 1.0 - own.throttled / own.seconds)
    {
        let [own_text, next_text] = [1.0 - own, 1.0 - next].map(percent);
        (
            format!(
                "GPU {gpu} is throttled {own_text} of the time, and the others at most {next_text}"
            ),
            hardware,
            next - own,
        )
    } else if let Some((gpu, own, next)) = lowest(|own| own.cycles / own.clocked / 1e6) {
        (
            format!("GPU {gpu} works at {own:.0} MHz, and the others at {next:.0} MHz or more"),
            hardware,
            1.0 - own / next,
        )
    } else {
        let (gpu, own, next) = lowest(|own| own.busy / own.seconds)
            .filter(|(_, own, next)| next - own >= job.rules.imbalance)?;
        let evidence = format!(
            "GPU {gpu} averages {} utilization, and the others {} or more",
            percent(own),
            percent(next)
        );
        (evidence, "spread the work evenly over its GPUs", (next - own) / working.len() as f64)
    };
    Some(finding("imbalanced", evidence, fix, loss * sum(working, |own| own.1.work.seconds)))
}

/// The work so far is at stake, unless there is a checkpoint.
pub(super) fn likely_oom(evidence: String, gpu_seconds: f64) -> Finding {
    let fix = "check its log; if so, use smaller batches, activation checkpointing or a larger GPU";
    finding(LIKELY_OOM, evidence, fix, gpu_seconds)
}
