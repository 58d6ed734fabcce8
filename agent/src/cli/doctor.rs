//! `gpuwarden doctor`: prints each GPU's readings, and then the checks.

use anyhow::bail;
use clap::Args;

use super::flags::{AgentFlags, SourceFlags};
use super::output::{print, table};
use crate::doctor::{self, Check, CheckOutcome, Examination, SurveyedDevice};

#[derive(Args)]
pub(super) struct Options {
    #[command(flatten)]
    agent: AgentFlags,
    #[command(flatten)]
    source: SourceFlags,
}

impl Options {
    pub(super) fn run(self) -> anyhow::Result<()> {
        let config = self.source.apply(self.agent.load()?);
        let Examination { devices, checks } = doctor::examine(&config)?;

        let mut sections: Vec<_> = devices.iter().map(readings_table).collect();
        let check_lines: Vec<_> = checks.iter().map(format_check).collect();
        sections.push(check_lines.join("\n"));
        print(&sections.join("\n\n"))?;

        match checks.iter().filter_map(Check::problem).count() {
            0 => Ok(()),
            1 => bail!("found 1 problem"),
            problems => bail!("found {problems} problems"),
        }
    }
}

fn readings_table(device: &SurveyedDevice) -> String {
    let rows = device.readings.iter().map(|(signal, reading)| {
        let name = signal.name().to_owned();
        let call_time = format!("{:.3} ms", reading.call_time.as_secs_f64() * 1e3);
        match reading.value {
            Ok(value) => {
                let rounded = (value * 1e3).round() / 1e3;
                [name, "working".into(), rounded.to_string(), call_time]
            }
            Err(cause) => [name, cause.to_string(), "-".into(), call_time],
        }
    });
    let readings = table(["READING", "STATE", "VALUE", "CALL"], rows);
    format!("{}: {}\n{readings}", device.name, device.description)
}

fn format_check(Check { subject, found, verdict }: &Check) -> String {
    match verdict {
        CheckOutcome::Fine => format!("ok       {subject}: {found}"),
        CheckOutcome::Note(advice) => format!("note     {subject}: {found}\n         {advice}"),
        CheckOutcome::Problem(fix) => format!("PROBLEM  {subject}: {found}\n         Fix: {fix}"),
    }
}
