//! Draining in Slurm. Its brake is a count of our drains, taken before and after our own.

use std::time::Duration;

use gpuwarden_config::{Config, MaxNodes};
use gpuwarden_io::input::too_large;
use gpuwarden_model::allocation::Problem;
use gpuwarden_model::cordon::{CordonMark, NodeState};

use super::{Scheduler, Setback, brake};
use crate::owners::jittered;
use crate::owners::slurm::{each_line, node_name, run};

const LOOK_EVERY: Duration = Duration::from_secs(10);

const MAX_NODE_BYTES: usize = 1 << 20;

pub(super) struct Slurm<'a> {
    config: &'a Config,
    name: Option<String>,
    seen: Node,
}

#[derive(Debug, Default, PartialEq)]
struct Node {
    view: NodeState,
    is_down: bool,
    has_gpus: bool,
}

impl Node {
    fn is_ours(&self) -> bool {
        self.view.mark.is_some()
    }
}

/// From one node's part of `scontrol show node`, in which only administrators write.
fn parse_node(text: &str) -> Option<Node> {
    let field = |key| text.lines().find_map(|line| line.trim_start().strip_prefix(key));
    let state = field("State=")?.split(' ').next()?;
    let has = |flag| {
        state.split('+').any(|own| own.trim_end_matches(|c: char| !c.is_alphabetic()) == flag)
    };
    let reason =
        field("Reason=").map(|own| own.rsplit_once(" [").map_or(own, |(reason, _)| reason));
    // A reason can outlast its drain.
    let mark = reason.filter(|_| has("DRAIN")).and_then(CordonMark::parse);
    // A drain would overwrite the reason of someone's reboot.
    let awaits_reboot = reason.is_some_and(|own| CordonMark::parse(own).is_none())
        && (has("REBOOT_REQUESTED") || has("REBOOT_ISSUED"));
    let view = NodeState {
        is_out: has("DRAIN") || has("DOWN") || has("FAIL") || awaits_reboot,
        mark,
        // The reason outlasts the flag.
        is_overwritten: has("DRAIN")
            && (has("INVALID_REG") || reason.is_some_and(|own| own.starts_with("gres/gpu"))),
        ..NodeState::default()
    };
    Some(Node {
        view,
        is_down: has("DOWN"),
        has_gpus: field("Gres=")
            .is_some_and(|own| own.split(',').any(|item| item.starts_with("gpu"))),
    })
}

/// Shows `each` the nodes as they come. With no name, that is the whole cluster.
async fn show(name: &[&str], mut each: impl FnMut(Node)) -> Result<(), Problem> {
    let mut text = String::new();
    let mut end_node = |text: &mut String| {
        if let Some(node) = parse_node(text) {
            each(node);
        }
        text.clear();
    };
    let add_line = |line: &str| {
        if line.starts_with("NodeName=") {
            end_node(&mut text);
        }
        if text.len() + line.len() > MAX_NODE_BYTES {
            return Err(too_large("one node", MAX_NODE_BYTES));
        }
        text += line;
        Ok(())
    };
    each_line("scontrol", &[&["--all", "show", "node"], name].concat(), add_line).await?;
    end_node(&mut text);
    Ok(())
}

impl<'a> Slurm<'a> {
    pub(super) fn new(config: &'a Config) -> Self {
        Self { config, name: None, seen: Node::default() }
    }

    async fn update(&self, changes: &[&str]) -> Result<(), Problem> {
        let name = format!("NodeName={}", self.name.as_deref().unwrap_or_default());
        let done = run("scontrol", &[&["update", &name], changes].concat()).await;
        done.map(drop).map_err(|problem| Problem {
            fix: "Run the agent as root, or as a Slurm administrator",
            ..problem
        })
    }

    async fn drain(&self, mark: &CordonMark) -> Result<(), Problem> {
        self.update(&["State=DRAIN", &format!("Reason={mark}")]).await
    }

    pub(super) async fn examine(mut self) -> Result<String, Problem> {
        self.look().await?;
        let may = if nix::unistd::geteuid().is_root() {
            "can"
        } else {
            "can, if this user is a Slurm administrator,"
        };
        Ok(format!("the agent {may} drain {} in Slurm", self.name.unwrap_or_default()))
    }
}

impl Scheduler for Slurm<'_> {
    async fn look(&mut self) -> Result<NodeState, Problem> {
        let name = match &mut self.name {
            Some(name) => name,
            none => none.insert(node_name(self.config).await?),
        };
        let mut count = 0;
        let mut last = None;
        show(&[name], |node| {
            count += 1;
            last = Some(node);
        })
        .await?;
        // A name such as `ALL` or `gpu[1-9]` would drain many.
        let Some(node) = last.filter(|_| count == 1) else {
            return Err(Problem::new(
                format!("{name} is not one node of Slurm's"),
                "Set host.node_name to its NodeName",
            ));
        };
        self.seen = node;
        Ok(self.seen.view.clone())
    }

    async fn cordon(&mut self, mark: &CordonMark, limit: MaxNodes) -> Result<(), Setback> {
        let count = async || {
            let mut ours = 0;
            let mut with_gpus = 0;
            show(&[], |node| {
                ours += usize::from(node.is_ours());
                with_gpus += usize::from(node.has_gpus);
            })
            .await?;
            Ok::<_, Problem>((ours, limit.of(with_gpus)))
        };
        if self.seen.view.mark.is_none() {
            let (out, limit) = count().await?;
            if out >= limit {
                return Err(brake(out, limit));
            }
            // Counting a large cluster takes long enough for a person to drain the node.
            if self.look().await?.is_out {
                return Err(Setback::Conflict);
            }
        }
        if self.seen.view.mark.as_ref() != Some(mark) {
            self.drain(mark).await?;
        }
        let (out, limit) = count().await?;
        if out > limit {
            self.look().await?;
            self.release().await?;
            return Err(brake(out - 1, limit));
        }
        Ok(())
    }

    async fn keep(&mut self, mark: &CordonMark, _: MaxNodes) -> Result<(), Setback> {
        if self.seen.view.mark.as_ref() != Some(mark) {
            self.drain(mark).await?;
        }
        Ok(())
    }

    async fn release(&mut self) -> Result<(), Setback> {
        if self.seen.view.mark.is_some() {
            // A resume would cancel a reboot, but is needed where Slurm has set the node down.
            let done = self
                .update(&[if self.seen.is_down { "State=RESUME" } else { "State=UNDRAIN" }])
                .await;
            // For a node that has not registered, Slurm does it and reports an error.
            if done.is_err() && self.look().await?.mark.is_some() {
                done?;
            }
        }
        Ok(())
    }

    async fn changed(&mut self) {
        tokio::time::sleep(jittered(LOOK_EVERY)).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drain_is_ours_by_its_state_and_its_exact_reason() {
        let ours = "gpuwarden: GPU 0 xid:79 (incident 3)";
        let read = |state: &str, reason: &str| {
            let shown = format!(
                "NodeName=n Arch=x86_64\n   Gres=gpu:4\n   State={state} ThreadsPerCore=1\n   Reason={reason} [root@2026-01-01T00:00:00]\n\n"
            );
            let node = parse_node(&shown).unwrap();
            assert!(node.has_gpus);
            (node.view.is_out, node.is_ours())
        };
        assert_eq!(read("MIXED+DRAIN", ours), (true, true));
        assert_eq!(
            read("DOWN*+DRAIN+REBOOT_ISSUED", &format!("{ours} : reboot issued")),
            (true, true)
        );
        assert_eq!(read("IDLE+NOT_RESPONDING", ours), (false, false));
        assert_eq!(read("IDLE+POWERED_DOWN", ""), (false, false));
        assert_eq!(read("IDLE+DRAIN", &format!("{ours}, ticket 12")), (true, false));
        assert_eq!(read("MIXED+REBOOT_REQUESTED", "firmware"), (true, false));
        assert_eq!(read("DOWN*", "Not responding"), (true, false));
    }
}
