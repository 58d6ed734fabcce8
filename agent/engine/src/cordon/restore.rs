//! Takes in the stored incidents. That is at the start, unless the database could not be read then.
//! In that case this run may have numbered incidents of its own from 1.

use gpuwarden_config::{CordonSettings as Settings, Mode};
use gpuwarden_model::cordon::DesiredState;
use gpuwarden_model::incident::{AuditRecord, Incident, Renumbering};

use super::{Cordon, Open, State};

impl Cordon {
    /// Has the scheduler searched for a cordon of ours that we know nothing of.
    pub(crate) fn find_unknown_cordon(&mut self, settings: &Settings) {
        if self.state.goal == DesiredState::Untouched
            && self.state.open.is_none()
            && settings.mode == Mode::Enforce
        {
            self.aim(DesiredState::FindCordon);
        }
    }

    /// `newest` is the last row of the table of incidents.
    pub(crate) fn restore(
        &mut self,
        mut stored: State,
        newest: Option<&Incident>,
        boot_id: &str,
    ) -> Renumbering {
        let is_row_damaged = stored.open.as_ref().is_some_and(|open| {
            let Incident { id, causes, .. } = &open.incident;
            newest.is_none_or(|row| (row.id, row.causes.len()) < (*id, causes.len()))
        });
        if let Some(incident) = newest {
            stored.make_up_for_damage(incident, boot_id);
        }
        let ours = std::mem::replace(&mut self.state, stored);
        self.standing = None;

        let mut renumbering = Renumbering { offset: self.state.last_incident, joined: None };
        self.state.last_incident += ours.last_incident;
        self.state.recovered_at = ours.recovered_at.or(self.state.recovered_at);
        match (ours.open, &mut self.state.open) {
            (Some(our_open), Some(stored_open)) => {
                renumbering.joined = Some((our_open.incident.id, stored_open.incident.id));
                self.state.last_incident = renumbering.offset + ours.last_incident - 1;
                stored_open.incident.add_causes(our_open.incident.causes);
                stored_open.failed_in = our_open.failed_in;
                if matches!(ours.goal, DesiredState::KeepCordoned(_)) {
                    self.state.goal = ours.goal;
                }
            }
            (Some(mut our_open), None) => {
                our_open.incident.id += renumbering.offset;
                self.state.open = Some(our_open);
                self.state.goal = ours.goal;
            }
            (None, None) if ours.last_incident > 0 => {
                self.state.goal = ours.goal;
                self.state.lifting = ours.lifting;
            }
            (None, _) => {}
        }
        renumbering.apply_to(&mut self.records);
        if let Some(open) = &self.state.open
            && (is_row_damaged || renumbering.joined.is_some())
        {
            self.records.push(AuditRecord::Incident(open.incident.clone()));
        }
        renumbering
    }
}

impl State {
    /// The table of incidents says again some of what the state may have lost.
    fn make_up_for_damage(&mut self, newest: &Incident, boot_id: &str) {
        let is_newest = newest.id >= self.last_incident;
        self.last_incident = self.last_incident.max(newest.id);
        if let Some(open) = self.open.as_mut().filter(|open| open.incident.id == newest.id)
            && open.incident.causes.len() < newest.causes.len()
        {
            open.incident = newest.clone();
        }
        if self.open.is_none() && newest.closed_at.is_none() && is_newest {
            self.open = Some(Open {
                incident: newest.clone(),
                failed_in: boot_id.into(),
                gpus: 0,
                dry_run_recorded: true,
            });
        }
    }
}
