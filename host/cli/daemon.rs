//! `hotberth daemon`

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use crate::daemon::config::Config;
use crate::sandbox::Setting;

#[derive(Args)]
pub struct Options {
    /// Schedule this many make-believe GPUs, in place of the real ones
    #[arg(long, value_name = "N")]
    virtual_gpus: Option<u32>,
    /// Where jobs and logs are kept [default: /var/lib/hotberth for root, else ~/.local/state/hotberth]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Where to listen [default: /run/hotberth/hotberth.sock for root, else ~/.local/state/hotberth/hotberth.sock]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// The policy to begin with: a name, or the path of a .wasm file [default: backfill]
    #[arg(long)]
    policy: Option<String>,
    /// A parameter for that policy
    #[arg(long = "set", value_name = "KEY=VALUE")]
    settings: Vec<Setting>,
    /// A directory of .wasm policies to offer, and to watch for changes
    #[arg(long, value_name = "DIR")]
    policy_dir: Option<PathBuf>,
    /// Where inference requests are taken, once a service is added [default: 127.0.0.1:8000]
    #[arg(long, value_name = "ADDR")]
    serve: Option<std::net::SocketAddr>,
    /// A TOML file with these settings and more; flags win over it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Log more, including policies' debug messages
    #[arg(short, long)]
    verbose: bool,
}

pub fn run(options: Options) -> Result<()> {
    super::output::log_to_stderr(if options.verbose {
        tracing::Level::DEBUG
    } else {
        tracing::Level::INFO
    });
    let file = options.config.as_deref().map(Config::read).transpose()?.unwrap_or_default();
    // The file's parameters are for the file's policy.
    let mut settings = if options.policy.is_none() || options.policy == file.policy {
        Setting::from_table(&file.parameters)
    } else {
        Vec::new()
    };
    settings.extend(options.settings);
    let inherited =
        || std::env::var_os("HOTBERTH_SOCKET").filter(|path| !path.is_empty()).map(PathBuf::from);
    let config = Config {
        virtual_gpus: options.virtual_gpus.or(file.virtual_gpus),
        state_dir: options.state_dir.or(file.state_dir),
        socket: options.socket.or(file.socket).or_else(inherited),
        policy: options.policy.or(file.policy),
        policy_dir: options.policy_dir.or(file.policy_dir),
        serve: options.serve.unwrap_or(file.serve),
        ..file
    };
    crate::daemon::run(config, settings)
}
