//! `gpuwarden manuals`: writes the man pages and the shell completions, when a package is built.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::{Args, Command};
use clap_complete::Shell;

const NOTES: &str = "\
Settings are read from /etc/gpuwarden/config.toml. `gpuwarden config default` prints them all.

Records are kept in /var/lib/gpuwarden, and the manual is in /usr/share/doc/gpuwarden.

The exit status is 0 for success, 1 for failure, and 2 for bad usage or config.";

#[derive(Args)]
pub(super) struct Options {
    /// The folder that becomes the package's /usr/share
    share: PathBuf,
}

impl Options {
    pub(super) fn run(self, command_line: &Command) -> anyhow::Result<()> {
        write_manuals(&self.share, &without_hidden_commands(command_line))
            .with_context(|| format!("cannot write to {}", self.share.display()))
    }
}

/// The completions would otherwise offer the hidden commands too.
fn without_hidden_commands(command_line: &Command) -> Command {
    let visible = command_line.get_subcommands().filter(|command| !command.is_hide_set());
    Command::new("gpuwarden")
        .version(env!("CARGO_PKG_VERSION"))
        .about(command_line.get_about().cloned().unwrap_or_default())
        .args(command_line.get_arguments().cloned())
        .subcommands(visible.cloned())
}

fn write_manuals(share: &Path, command_line: &Command) -> std::io::Result<()> {
    let man_folder = share.join("man/man1");
    fs::create_dir_all(&man_folder)?;
    clap_mangen::generate_to(command_line.clone().after_help(NOTES), man_folder)?;

    for (shell, folder, file_name) in [
        (Shell::Bash, "bash-completion/completions", "gpuwarden"),
        (Shell::Fish, "fish/vendor_completions.d", "gpuwarden.fish"),
        (Shell::Zsh, "zsh/site-functions", "_gpuwarden"),
    ] {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut command_line.clone(), "gpuwarden", &mut script);

        let folder = share.join(folder);
        fs::create_dir_all(&folder)?;
        fs::write(folder.join(file_name), script)?;
    }
    Ok(())
}
