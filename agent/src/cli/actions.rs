//! `gpuwarden actions` and `uncordon`.

use clap::Args;

use super::Home;
use super::output::{cell, print, table, time};
use crate::engine::Action;
use crate::export::Order;

#[derive(Args)]
pub(super) struct Options {
    #[command(flatten)]
    home: Home,
    /// Print JSON in place of a table
    #[arg(long)]
    json: bool,
}

impl Options {
    pub(super) fn run(self) -> anyhow::Result<()> {
        let actions = self.home.read(|store| store.actions())?;
        print(&match &*actions {
            _ if self.json => serde_json::to_string_pretty(&actions)?,
            [] => "Nothing has been done.".into(),
            _ => rows(&actions),
        })
    }
}

pub(super) fn rows(actions: &[Action]) -> String {
    let row = |own: &Action| {
        let Action { at, action, mode, outcome, incident, detail } = own.clone();
        [time(at), action, mode, outcome, cell(incident, |id| id.to_string()), detail]
    };
    table(["TIME", "ACTION", "MODE", "OUTCOME", "INCIDENT", "DETAIL"], actions.iter().map(row))
}

#[derive(Args)]
pub(super) struct Uncordon {
    #[command(flatten)]
    home: Home,
    /// Live with the faults that are still there, and forget GPUs that are missing
    #[arg(long)]
    accept: bool,
}

impl Uncordon {
    pub(super) fn run(self) -> anyhow::Result<()> {
        super::pause::give(&self.home, Order::Uncordon { accept: self.accept })
    }
}
