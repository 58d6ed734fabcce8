//! What a command means for GPUs, whichever scheduler runs it.

use std::sync::LazyLock;

use regex_lite::Regex;

static SESSION_COMMANDS: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"\b(jupyter[ -](lab|notebook|server)|jupyterhub-singleuser|start-notebook|code-server|code tunnel|rserver|sshd|sleep inf(inity)?|tail -f /dev/null)\b";
    Regex::new(pattern).expect("a valid pattern")
});

/// Whether it names a program that waits for a person.
pub(crate) fn names_a_session(command: &str) -> bool {
    SESSION_COMMANDS.is_match(command)
}

/// Whether that value of `NVIDIA_VISIBLE_DEVICES` has the container runtime hand over GPUs.
pub(crate) fn takes_gpus(value: &str) -> bool {
    !["", "void", "none"].contains(&value.trim()) && !value.contains('$')
}
