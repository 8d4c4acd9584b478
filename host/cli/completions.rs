//! `hotberth completions`

use anyhow::Result;
use clap::{Args, Command, CommandFactory};
use clap_complete::Shell;

#[derive(Args)]
#[command(after_help = "To install them:
  bash  hotberth completions bash > ~/.local/share/bash-completion/completions/hotberth
  zsh   hotberth completions zsh > ~/.zfunc/_hotberth, with that directory in $fpath
  fish  hotberth completions fish > ~/.config/fish/completions/hotberth.fish")]
pub struct Options {
    shell: Shell,
}

pub fn run(options: &Options) -> Result<()> {
    let all = super::Command::command();
    // The generators would also offer the commands that only hotberth itself runs.
    let offered = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let mut command =
        Command::new("hotberth").version(env!("CARGO_PKG_VERSION")).subcommands(offered);
    let mut script = Vec::new();
    clap_complete::generate(options.shell, &mut command, "hotberth", &mut script);
    super::output::write(&script)
}
