//! Each kind of finding: when it holds, its evidence and its fix.

use gpuwarden_model::finding::{Finding, FindingKind};
use gpuwarden_model::format::{gibibytes, percent, span};
use gpuwarden_model::job::SchedulerKind;

use super::gpu_profile::{GpuProfile, WorkSums};
use super::job_view::{GpuView, JobView};
use crate::activity::Activity;

/// Creating a CUDA context is a moment's activity. Real work lasts at least this share of
/// `findings.after`, or of what the job's busiest GPU has done.
const MIN_WORK_SHARE: f64 = 0.05;

// A job with fewer bursts than either of these has phases, and is not waiting for input.
const MIN_BURSTS_PER_GPU: f64 = 5.0;
const MIN_BURSTS_PER_SECOND: f64 = 1.0 / 120.0;

/// One of the job's GPUs: how it is now, and how the job has used it.
#[derive(Clone, Copy)]
pub(super) struct HeldGpu<'a> {
    pub(super) view: &'a GpuView<'a>,
    pub(super) profile: &'a GpuProfile,
}

impl HeldGpu<'_> {
    fn has_worked(&self, job: &JobView) -> bool {
        self.profile.work.seconds >= job.min_watched_seconds() / 2.0
    }
}

/// Returns the findings that hold now, but for `likely_oom`, which an event raises.
pub(super) fn find(job: &JobView, held: &[HeldGpu]) -> Vec<Finding> {
    let mut findings = Vec::new();
    if job.idleness.is_some() {
        findings.extend(no_gpu_use(job, held));
        findings.extend(unused_gpus(job, held));
        findings.extend(abandoned(job, held));
        findings.extend(stuck(job, held));
    }

    let working: Vec<_> = held.iter().copied().filter(|gpu| gpu.has_worked(job)).collect();
    if !working.is_empty() {
        findings.extend(oversized_or_underused(job, &working));
        findings.extend(input_bound(job, &working));
        findings.extend(imbalanced(job, &working));
    }
    findings
}

fn finding(kind: FindingKind, evidence: String, fix: &str, gpu_seconds: f64) -> Finding {
    Finding {
        kind: kind.into_str().into(),
        evidence,
        fix: fix.into(),
        gpu_hours: gpu_seconds / 3_600.0,
        profile: None,
    }
}

/// Sums a time over the GPUs, each weighted by the job's share of it.
fn gpu_seconds(gpus: &[HeldGpu], seconds: impl Fn(&HeldGpu) -> f64) -> f64 {
    gpus.iter().map(|gpu| gpu.profile.share * seconds(gpu)).sum()
}

fn total_work(gpus: &[HeldGpu], measure: fn(&WorkSums) -> f64) -> f64 {
    gpus.iter().map(|gpu| measure(&gpu.profile.work)).sum()
}

fn count_gpus(count: usize) -> String {
    if count == 1 { "1 GPU".into() } else { format!("{count} GPUs") }
}

/// How the job's owner asks for that many GPUs, or MIG instances of that profile.
fn request(job: &JobView, count: usize, mig_profile: Option<&str>) -> String {
    let scheduler = job.id.scheduler;
    match mig_profile {
        None if scheduler == SchedulerKind::Slurm => format!("--gres=gpu:{count}"),
        None if scheduler == SchedulerKind::Kubernetes => format!("nvidia.com/gpu: {count}"),
        None => count_gpus(count),
        Some(name) if scheduler == SchedulerKind::Slurm => format!("--gres=gpu:{name}:{count}"),
        Some(name) if scheduler == SchedulerKind::Kubernetes => {
            format!("nvidia.com/mig-{name}: {count}")
        }
        Some(name) => format!("{count} × {name}"),
    }
}

fn no_gpu_use(job: &JobView, held: &[HeldGpu]) -> Option<Finding> {
    let is_untouched = |gpu: &HeldGpu| {
        gpu.view.allocated
            && !gpu.profile.has_had_process
            && gpu.profile.active_seconds == 0.0
            && gpu.profile.listed_seconds >= job.min_watched_seconds()
    };
    if !held.iter().all(is_untouched) {
        return None;
    }
    let seconds = held.iter().map(|gpu| gpu.profile.listed_seconds).reduce(f64::min)?;
    Some(finding(
        FindingKind::NoGpuUse,
        format!(
            "held {}, and started no process there in {}",
            count_gpus(held.len()),
            span(seconds)
        ),
        "do not ask for a GPU if this is CPU work, or else find out why the work has not started",
        gpu_seconds(held, |gpu| gpu.profile.listed_seconds),
    ))
}

fn unused_gpus(job: &JobView, held: &[HeldGpu]) -> Option<Finding> {
    let most_active = held.iter().map(|gpu| gpu.profile.active_seconds).fold(0.0, f64::max);
    // A GPU that has done its part and now waits, as during an evaluation on another, is needed.
    let is_unused = |gpu: &HeldGpu| {
        gpu.view.allocated
            && gpu.view.activity == Activity::Inactive
            && gpu.view.inactive_for >= job.settings.after
            && gpu.profile.active_seconds <= MIN_WORK_SHARE * most_active
    };
    let (unused, used): (Vec<HeldGpu>, Vec<HeldGpu>) = held.iter().copied().partition(is_unused);
    if unused.is_empty() || !used.iter().any(|gpu| gpu.has_worked(job)) {
        return None;
    }
    let mig_profile = used[0].view.gpu.mig.as_ref().and_then(|mig| mig.profile.as_deref());
    Some(finding(
        FindingKind::UnusedGpus,
        format!("held {}, used {}", count_gpus(held.len()), used.len()),
        &format!("ask for {}", request(job, used.len(), mig_profile)),
        gpu_seconds(&unused, |gpu| gpu.view.inactive_for.as_secs_f64()),
    ))
}

fn abandoned(job: &JobView, held: &[HeldGpu]) -> Option<Finding> {
    let idle_seconds = job.idle_seconds()?;
    if !job.is_interactive() {
        return None;
    }
    Some(finding(
        FindingKind::Abandoned,
        format!("an interactive job that has done no GPU work for {}", span(idle_seconds)),
        "end it when you leave, or start it with a time limit",
        gpu_seconds(held, |_| idle_seconds),
    ))
}

fn stuck(job: &JobView, held: &[HeldGpu]) -> Option<Finding> {
    let bytes: f64 = held.iter().map(|gpu| gpu.view.memory_bytes.unwrap_or(0) as f64).sum();
    let min_active_seconds = MIN_WORK_SHARE * job.min_watched_seconds();
    let was_busy = held.iter().any(|gpu| gpu.profile.active_seconds >= min_active_seconds);
    if job.is_service() || !was_busy || bytes == 0.0 {
        return None;
    }

    let stuck = |symptom: &str, seconds| {
        finding(
            FindingKind::Stuck,
            format!("was busy, still holds {}, and {symptom}", gibibytes(bytes)),
            "look for a deadlock or a dead worker, and make the job exit when it is done",
            seconds,
        )
    };
    if let Some(idle_seconds) = job.idle_seconds()
        && !job.is_interactive()
    {
        let symptom = format!("has done no GPU work for {}", span(idle_seconds));
        return Some(stuck(&symptom, gpu_seconds(held, |_| idle_seconds)));
    }

    // The ranks that wait for a dead one spin, and the dead one's GPU is inactive.
    let spins = |gpu: &HeldGpu| gpu.profile.stalled_seconds > 0.0 && !gpu.view.is_shared;
    let is_hung = held.iter().any(spins)
        && held.iter().all(|gpu| spins(gpu) || gpu.view.activity == Activity::Inactive);
    let symptom = "spins with no memory traffic, as in a hung collective";
    is_hung.then(|| stuck(symptom, gpu_seconds(held, |gpu| gpu.profile.stalled_seconds)))
}

/// A job with low utilization is `oversized` if it also needs little memory, and else `underused`.
fn oversized_or_underused(job: &JobView, working: &[HeldGpu]) -> Option<Finding> {
    let utilization =
        total_work(working, |work| work.busy_seconds) / total_work(working, |work| work.seconds);
    if utilization >= job.settings.low_utilization {
        return None;
    }
    let memories: Option<Vec<_>> =
        working.iter().map(|gpu| gpu.profile.peak_bytes.zip(gpu.profile.total_bytes)).collect();
    let (peak, total) =
        memories?.into_iter().max_by(|(left, _), (right, _)| left.total_cmp(right))?;

    let evidence = format!(
        "averages {} utilization, and peaks at {} of {}",
        percent(utilization),
        gibibytes(peak),
        gibibytes(total)
    );
    let wasted =
        gpu_seconds(working, |gpu| gpu.profile.work.seconds - gpu.profile.work.busy_seconds);
    if peak >= job.settings.low_memory * total {
        let fix = "profile it: larger batches, mixed precision or fewer synchronizations may help";
        return Some(finding(FindingKind::Underused, evidence, fix, wasted));
    }

    let oversized = |fix: &str| finding(FindingKind::Oversized, evidence, fix, wasted);
    let gpu = working[0].view.gpu;
    if let Some(mig) = &gpu.mig {
        return Some(oversized(match mig.slices {
            Some(1) => "run several such tasks on the one instance",
            _ => "ask for a smaller MIG profile",
        }));
    }
    let mut mig_profiles = gpu.info.mig_profiles.iter();
    let Some(smallest) = mig_profiles.find(|profile| profile.fits(total, peak, utilization)) else {
        return Some(oversized(
            "ask for a smaller or a shared GPU, or run several such tasks on this one",
        ));
    };
    let name = smallest.name(total);
    let fix = format!(
        "it fits a {name} MIG instance: ask for {}",
        request(job, working.len(), Some(&name))
    );
    Some(Finding { profile: Some(name), ..oversized(&fix) })
}

fn input_bound(job: &JobView, working: &[HeldGpu]) -> Option<Finding> {
    let seconds = total_work(working, |work| work.seconds);
    let waiting_seconds = total_work(working, |work| work.waiting_seconds);
    let bursts = total_work(working, |work| work.bursts);
    let min_bursts =
        (MIN_BURSTS_PER_GPU * working.len() as f64).max(MIN_BURSTS_PER_SECOND * seconds);
    let waits_between_bursts =
        bursts >= min_bursts && waiting_seconds > job.settings.waiting_share * seconds;
    if job.is_service() || !waits_between_bursts {
        return None;
    }
    let period = span(seconds / bursts);
    let waiting = percent(waiting_seconds / seconds);
    Some(finding(
        FindingKind::InputBound,
        format!("works in a burst every {period}, and waits {waiting} of the time"),
        "give the data loader more workers and CPUs, prefetch, or copy the data to a local disk",
        gpu_seconds(working, |gpu| gpu.profile.work.waiting_seconds),
    ))
}

/// A GPU that is well below all of the job's others in some measure.
struct Straggler {
    index: u32,
    value: f64,
    /// The lowest value among the others.
    others: f64,
}

impl Straggler {
    fn find(job: &JobView, working: &[HeldGpu], measure: fn(&WorkSums) -> f64) -> Option<Self> {
        let mut values: Vec<_> = working
            .iter()
            .map(|gpu| (gpu.view.gpu.info.index, measure(&gpu.profile.work)))
            .collect();
        values.sort_by(|(_, left), (_, right)| left.total_cmp(right));
        let &[(index, value), (_, others), ..] = values.as_slice() else { return None };
        let is_known = values.iter().all(|(_, value)| value.is_finite());
        let is_behind = value < others * (1.0 - job.settings.imbalance);
        (is_known && is_behind).then_some(Self { index, value, others })
    }
}

fn imbalanced(job: &JobView, working: &[HeldGpu]) -> Option<Finding> {
    const TELL_OPERATORS: &str =
        "tell the cluster's operators, since that GPU's cooling or power supply may be at fault";

    let model = &working[0].view.gpu.info.model;
    let is_comparable =
        |gpu: &HeldGpu| gpu.view.gpu.mig.is_none() && gpu.view.gpu.info.model == *model;
    if !working.iter().all(is_comparable) {
        return None;
    }
    let seconds = total_work(working, |work| work.seconds);
    let imbalanced = |evidence, fix, lost_share: f64| {
        Some(finding(FindingKind::Imbalanced, evidence, fix, lost_share * seconds))
    };

    let unthrottled_share = |work: &WorkSums| 1.0 - work.throttled_seconds / work.seconds;
    if let Some(Straggler { index, value, others }) =
        Straggler::find(job, working, unthrottled_share)
    {
        let evidence = format!(
            "GPU {index} is throttled {} of the time, and the others at most {}",
            percent(1.0 - value),
            percent(1.0 - others)
        );
        return imbalanced(evidence, TELL_OPERATORS, others - value);
    }

    let megahertz = |work: &WorkSums| work.cycles / work.clocked_seconds / 1e6;
    if let Some(Straggler { index, value, others }) = Straggler::find(job, working, megahertz) {
        let evidence = format!(
            "GPU {index} works at {value:.0} MHz, and the others at {others:.0} MHz or more"
        );
        return imbalanced(evidence, TELL_OPERATORS, 1.0 - value / others);
    }

    let utilization = |work: &WorkSums| work.busy_seconds / work.seconds;
    let Straggler { index, value, others } = Straggler::find(job, working, utilization)?;
    if others - value < job.settings.imbalance {
        return None;
    }
    let evidence = format!(
        "GPU {index} averages {} utilization, and the others {} or more",
        percent(value),
        percent(others)
    );
    let lost_share = (others - value) / working.len() as f64;
    imbalanced(evidence, "spread the work evenly over its GPUs", lost_share)
}

/// `gpu_seconds` is all of the job's work so far, which is lost unless there is a checkpoint.
pub(super) fn likely_oom(evidence: String, gpu_seconds: f64) -> Finding {
    let fix = "check the job's log, and if it ran out of memory use smaller batches, \
               activation checkpointing or a larger GPU";
    finding(FindingKind::LikelyOom, evidence, fix, gpu_seconds)
}
