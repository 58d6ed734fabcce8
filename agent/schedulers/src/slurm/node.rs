//! Reads nodes from the output of `scontrol show node`, in which only administrators write.

use gpuwarden_io::input::too_large;
use gpuwarden_model::cordon::{CordonMark, NodeState};

use super::tool::{ToolError, stream_lines};

const MAX_NODE_BYTES: usize = 1 << 20;

#[derive(Debug, Default, PartialEq)]
pub(super) struct NodeRecord {
    pub(super) state: NodeState,
    pub(super) is_down: bool,
    pub(super) has_gpus: bool,
}

impl NodeRecord {
    pub(super) fn is_drained_by_us(&self) -> bool {
        self.state.mark.is_some()
    }

    /// From one node's part of the output.
    fn parse(text: &str) -> Option<Self> {
        let flags = field(text, "State=")?.split(' ').next()?;
        let has_flag = |flag| has_flag(flags, flag);
        let is_drained = has_flag("DRAIN");
        let is_down = has_flag("DOWN");
        let reason = field(text, "Reason=").map(without_author);

        // A drain would overwrite the reason of someone's reboot.
        let has_others_reason = reason.is_some_and(|reason| CordonMark::parse(reason).is_none());
        let awaits_reboot =
            has_others_reason && (has_flag("REBOOT_REQUESTED") || has_flag("REBOOT_ISSUED"));

        // Slurm's reason for a missing GPU outlasts the flag.
        let is_missing_gpus =
            has_flag("INVALID_REG") || reason.is_some_and(|reason| reason.starts_with("gres/gpu"));

        let state = NodeState {
            is_out_of_service: is_drained || is_down || has_flag("FAIL") || awaits_reboot,
            // A reason can outlast its drain.
            mark: reason.filter(|_| is_drained).and_then(CordonMark::parse),
            is_overwritten: is_drained && is_missing_gpus,
            ..NodeState::default()
        };
        let gres = field(text, "Gres=").unwrap_or_default();
        let has_gpus = gres.split(',').any(|item| item.starts_with("gpu"));
        Some(Self { state, is_down, has_gpus })
    }
}

/// The rest of the line that starts with `key`.
fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.trim_start().strip_prefix(key))
}

/// `flags` is as in `DOWN*+DRAIN`.
fn has_flag(flags: &str, wanted: &str) -> bool {
    let is_suffix = |character: char| !character.is_alphabetic();
    flags.split('+').any(|flag| flag.trim_end_matches(is_suffix) == wanted)
}

/// Slurm adds ` [user@time]` to a reason.
fn without_author(reason: &str) -> &str {
    reason.rsplit_once(" [").map_or(reason, |(reason, _author)| reason)
}

/// Gives `on_node` each node as it comes. With no name, that is the whole cluster.
pub(super) async fn stream_nodes(
    name: Option<&str>,
    mut on_node: impl FnMut(NodeRecord),
) -> Result<(), ToolError> {
    let mut arguments = vec!["--all", "show", "node"];
    arguments.extend(name);

    let mut text = String::new();
    let mut end_node = |text: &mut String| {
        if let Some(node) = NodeRecord::parse(text) {
            on_node(node);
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

    stream_lines("scontrol", &arguments, add_line).await?;
    end_node(&mut text);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const OUR_REASON: &str = "gpuwarden: GPU 0 xid:79 (incident 3)";

    #[derive(Debug, PartialEq)]
    enum Seen {
        InService,
        OutByUs,
        OutByOthers,
    }

    fn read(state: &str, reason: &str) -> Seen {
        let shown = format!(
            "NodeName=n Arch=x86_64\n   Gres=gpu:4\n   State={state} ThreadsPerCore=1\n   \
             Reason={reason} [root@2026-01-01T00:00:00]\n\n"
        );
        let node = NodeRecord::parse(&shown).unwrap();
        assert!(node.has_gpus);
        match (node.state.is_out_of_service, node.is_drained_by_us()) {
            (false, false) => Seen::InService,
            (true, true) => Seen::OutByUs,
            (true, false) => Seen::OutByOthers,
            (false, true) => panic!("a node in service has our mark"),
        }
    }

    #[test]
    fn a_drain_with_our_exact_reason_is_ours_even_through_a_reboot() {
        assert_eq!(read("MIXED+DRAIN", OUR_REASON), Seen::OutByUs);
        let rebooted = format!("{OUR_REASON} : reboot issued");
        assert_eq!(read("DOWN*+DRAIN+REBOOT_ISSUED", &rebooted), Seen::OutByUs);
    }

    #[test]
    fn a_node_that_is_not_drained_is_in_service_whatever_its_reason() {
        assert_eq!(read("IDLE+NOT_RESPONDING", OUR_REASON), Seen::InService);
        assert_eq!(read("IDLE+POWERED_DOWN", ""), Seen::InService);
    }

    #[test]
    fn any_other_reason_is_someone_elses() {
        assert_eq!(read("IDLE+DRAIN", &format!("{OUR_REASON}, ticket 12")), Seen::OutByOthers);
        assert_eq!(read("MIXED+REBOOT_REQUESTED", "firmware"), Seen::OutByOthers);
        assert_eq!(read("DOWN*", "Not responding"), Seen::OutByOthers);
    }
}
