//! Judges each job at the end of a step, and describes the jobs and teams for the snapshot.

use std::sync::Arc;
use std::time::Duration;

use gpuwarden_config::Config;
use gpuwarden_model::job::JobId;
use gpuwarden_sampler::Signal;

use super::job::Job;
use super::{GpuUsage, JobTotals, Jobs, Moment};
use crate::findings::{Glance, Place};
use crate::{FlagChange, FlagSubject, GpuSnapshot, JobGpu, JobSnapshot, TeamSnapshot};

impl Jobs {
    pub(super) fn describe(
        &mut self,
        moment: &Moment,
        boards: &[&mut GpuSnapshot],
        events: &mut Vec<FlagChange>,
    ) -> Vec<JobSnapshot> {
        let &Moment { now, gpus, working, config, .. } = moment;
        let parts: Vec<_> = boards
            .iter()
            .flat_map(|board| board.parts())
            .filter_map(|part| {
                Some((part, self.tenancies.get(&part.key)?, gpus.all.get(&part.key)?))
            })
            .collect();
        let describe = |(id, job): (&JobId, &mut Job)| {
            let (mut held, mut places, mut is_given) = (Vec::new(), Vec::new(), false);
            for &(part, tenancy, gpu) in &parts {
                let Some(hold) = tenancy.holds.get(id) else { continue };
                let whole = [Signal::Utilization, Signal::GraphicsActive]
                    .into_iter()
                    .find_map(|own| part.readings.value(own));
                held.push(JobGpu {
                    info: part.info.clone(),
                    mig_instance: part.mig.as_ref().map(|mig| mig.id),
                    allocated: hold.allocated,
                    memory_bytes: hold.memory_bytes,
                    utilization: tenancy.utilization(hold, whole),
                });
                places.push(Place {
                    gpu: part,
                    allocated: hold.allocated,
                    is_shared: tenancy.is_shared(),

                    activity: tenancy.activity(hold, gpu.activity(now, &config.sampling)),
                    stretch: hold.stretch,
                    pids: tenancy.listed_at.map(|_| &hold.pids[..]),
                    memory_bytes: hold.memory_bytes,
                });
                is_given |= hold.allocated;
            }
            let unseen = match is_given {
                true => self.placements.unplaced.contains(id),
                false => working
                    .iter()
                    .any(|&index| job.could_work_unseen(index, now, gpus, &config.sampling)),
            };
            let idleness = job.judge(now, &places, unseen, config.idle.after);
            events.extend(
                job.idle_flag
                    .update(now, job.stretch, config.idle.after, || FlagSubject::Job(id.clone())),
            );
            let details =
                job.allocation.as_ref().map(|own| own.details.clone()).unwrap_or_default();
            let findings = job.examine(&Glance {
                now,
                job: id,
                details: &details,
                places: &places,
                idleness,
                rules: &config.findings,
            });
            JobSnapshot {
                totals: job.bill.clone(),
                details,
                first_seen: job.first_seen,
                gpus: held,
                idleness,
                findings,
                share: job.study.share(),
                phase: job.phases.current().map(Into::into),
                chosen_limit: None,
                reap_deadline: None,
            }
        };
        self.running.iter_mut().map(describe).collect()
    }

    pub(crate) fn ended(&mut self, now: Duration, config: &Config) -> Vec<Arc<JobTotals>> {
        self.bills.ended(now, config.owners.keep_ended)
    }

    pub(crate) fn teams(&self, jobs: &[JobSnapshot], config: &Config) -> Vec<TeamSnapshot> {
        let describe = |(name, &spend): (&Arc<str>, &GpuUsage)| {
            let mut own = jobs.iter().filter(|job| job.totals.counted_for == *name);
            let memory_bytes = own.try_fold(0_u64, |sum, job| sum.checked_add(job.memory_bytes()?));
            TeamSnapshot {
                name: name.clone(),
                usage: spend,
                memory_bytes,
                currency: config.cost.currency.clone(),
            }
        };
        self.bills.teams.iter().map(describe).collect()
    }
}
