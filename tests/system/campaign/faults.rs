//! How each kind of fault is injected, and how it is undone.

use std::time::Duration;

use gpuwarden_harness::{FakeDriverState, code};

use super::fault_kind::FaultKind;
use super::gpu_layout::IDLE_GPUS;
use super::testbed::Testbed;

const LOCK_DATABASE: &str = r#"setsid /usr/bin/python3 -c 'import sqlite3, time
database = sqlite3.connect("gpuwarden.db", timeout=60)
database.execute("BEGIN IMMEDIATE")
time.sleep(999)' &>/dev/null </dev/null & echo $! >locker"#;

const ADD_ODD_VALUES: &str = r#"/usr/bin/python3 - <<'END'
import sqlite3
sqlite3.connect("gpuwarden.db").executescript("""
UPDATE memory SET json = json_insert(json, '$.accepted[#]', json('[{"index": 0}, "port_down"]')) WHERE name = 'facts';
UPDATE memory SET json = '{' WHERE name = 'clocks';
""")
END"#;

#[derive(Clone, Copy, Debug)]
pub struct InjectedFault {
    pub kind: FaultKind,
    pub gpu: usize,
    /// Picks between the two forms of some faults: a clock that steps forward or back, a newer or
    /// an older driver, and a clean stop or a kill.
    pub is_forward: bool,
    pub length: Duration,
}

impl InjectedFault {
    /// Only an idle GPU can change its MIG mode.
    fn gpu_index(self) -> usize {
        if self.kind == FaultKind::MigChange {
            IDLE_GPUS.start + self.gpu % IDLE_GPUS.len()
        } else {
            self.gpu
        }
    }

    pub fn begin(self, testbed: &mut Testbed) {
        let index = self.gpu_index();
        let gpu = &testbed.node.gpus[index];
        match self.kind {
            FaultKind::Hang => gpu.hung.set(1),
            FaultKind::LostGpu => {
                testbed.scrape_checks.lost_gpus.insert(FakeDriverState::uuid(index));
                gpu.error.set(code::GPU_IS_LOST.into());
            }
            FaultKind::DriverReload => testbed.node.error.set(code::DRIVER_NOT_LOADED.into()),
            FaultKind::MigChange => {
                gpu.create_instance(0, 1, 3);
                gpu.create_instance(1, 2, 3);
                gpu.mig_mode.set(1);
                testbed.node.send_mig_change(index);
            }
            FaultKind::ClockStep => {
                testbed.set_clock(if self.is_forward { "+26h" } else { "-26h" })
            }
            FaultKind::SchedulerOutage => testbed.set_scheduler_outage(true),
            FaultKind::FullDisk => testbed.in_state_folder("! cat /dev/zero >filler"),
            FaultKind::Kill => testbed.restart("KILL", |_| {}),
            FaultKind::Downtime => {
                let signal = if self.is_forward { "TERM" } else { "KILL" };
                testbed.restart(signal, |testbed| testbed.let_jobs_run(self.length));
            }
            FaultKind::WrongClockStart => {
                testbed.restart("TERM", |testbed| testbed.set_clock("+400d"));
                testbed.let_jobs_run(Duration::from_secs(2));
                testbed.restart("TERM", |testbed| testbed.set_clock("+0"));
            }
            FaultKind::BlockedStderr => testbed.block_collector("stderr"),
            FaultKind::BlockedLedgerLog => testbed.block_collector("stdout"),
            FaultKind::LockedDatabase => testbed.in_state_folder(LOCK_DATABASE),
            FaultKind::ReadOnlyStart => testbed.restart("TERM", |testbed| {
                testbed.in_state_folder("mount -o remount,ro \"$PWD\"");
            }),
            FaultKind::NoInodesStart => testbed.restart("TERM", |testbed| {
                testbed.in_state_folder("! touch filler{1..999} 2>/dev/null");
            }),
            FaultKind::DeletedDatabase => testbed.delete_database(),
            FaultKind::OddValues => {
                testbed.restart("TERM", |testbed| testbed.in_state_folder(ADD_ODD_VALUES))
            }
            FaultKind::HarmlessErrors => {
                testbed.node.send_xid(index, 31);
                testbed.node.log(&FakeDriverState::xid_line(index, 31, "Ch 00000008, MMU Fault"));
                // Three bursts within a window would be a storm.
                gpu.ecc_corrected.set(5_000);
            }
        }
    }

    pub fn end(self, testbed: &mut Testbed) {
        let index = self.gpu_index();
        let gpu = &testbed.node.gpus[index];
        match self.kind {
            FaultKind::Hang => gpu.hung.set(0),
            FaultKind::LostGpu => gpu.error.set(0),
            FaultKind::DriverReload => {
                let major_version = if self.is_forward { 590 } else { 570 };
                testbed.node.set_driver_version([major_version, 48, 1]);
                for gpu in &testbed.node.gpus {
                    gpu.energy_millijoules.rise(500_000);
                }
                testbed.node.error.set(0);
            }
            FaultKind::MigChange => {
                gpu.mig_mode.set(0);
                for instance in &gpu.instances {
                    instance.destroy();
                }
                testbed.node.send_mig_change(index);
            }
            FaultKind::ClockStep => testbed.set_clock("+0"),
            FaultKind::SchedulerOutage => testbed.set_scheduler_outage(false),
            FaultKind::FullDisk | FaultKind::NoInodesStart => testbed.in_state_folder("rm filler*"),
            FaultKind::BlockedStderr => testbed.release_collector("stderr"),
            FaultKind::BlockedLedgerLog => testbed.release_collector("stdout"),
            FaultKind::LockedDatabase => testbed.in_state_folder("kill $(cat locker); rm locker"),
            FaultKind::ReadOnlyStart => testbed.in_state_folder("mount -o remount,rw \"$PWD\""),
            FaultKind::Kill
            | FaultKind::HarmlessErrors
            | FaultKind::Downtime
            | FaultKind::WrongClockStart
            | FaultKind::DeletedDatabase
            | FaultKind::OddValues => {}
        }
    }
}
