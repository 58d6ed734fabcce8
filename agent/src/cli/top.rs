//! `gpuwarden top`.

use std::io::IsTerminal;

use anyhow::{Context, ensure};
use clap::Args;
use gpuwarden_config::{FleetSettings, HttpUrl};

use super::ledgers::Credentials;
use super::{Place, Usage, client};

#[derive(Args)]
pub(super) struct Options {
    /// Another node's agent, as in http://gpu-17:9488. It may have a user and a password
    #[arg(value_parser = HttpUrl::parse)]
    url: Option<HttpUrl>,
    /// Use no colours. NO_COLOR does the same
    #[arg(long)]
    no_color: bool,
    #[command(flatten)]
    place: Place,
    #[command(flatten)]
    credentials: Credentials,
}

impl Options {
    pub(super) fn run(self) -> anyhow::Result<()> {
        ensure!(
            std::io::stdout().is_terminal(),
            Usage("top needs a terminal. For a pipe, use `gpuwarden status`".into())
        );
        let has_colour =
            !self.no_color && std::env::var_os("NO_COLOR").is_none_or(|own| own.is_empty());
        let mut credentials = FleetSettings::default();
        self.credentials.apply(&mut credentials);
        let get = move |route: &str| match &self.url {
            None => client::get(&self.place, route),
            Some(url) => gpuwarden_net::runtime()?
                .block_on(async {
                    tokio::time::timeout(
                        client::PATIENCE,
                        gpuwarden_reports::remote::fetch(url, &credentials, route, None),
                    )
                    .await?
                })
                .context("cannot read the agent at that URL"),
        };
        crate::top::run(get, has_colour)
    }
}
