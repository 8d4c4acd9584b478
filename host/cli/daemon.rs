//! `hotberth daemon`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use tracing::Level;

use crate::daemon::config::{Config, LogFormat};
use crate::daemon::dashboard::Address;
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
    /// Serve the dashboard at / and metrics at /metrics here, such as 127.0.0.1:9400
    #[arg(long, value_name = "ADDR")]
    listen: Option<Address>,
    /// Let other machines reach them; there is no login
    #[arg(long)]
    public: bool,
    /// Where inference requests are taken, once a service is added [default: 127.0.0.1:8000]
    #[arg(long, value_name = "ADDR")]
    serve: Option<std::net::SocketAddr>,
    /// A TOML file with these settings and more; flags win over it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// How to write the log [default: text]
    #[arg(long, value_name = "FORMAT")]
    log_format: Option<LogFormat>,
    /// Log more, including policies' debug messages
    #[arg(short, long)]
    verbose: bool,
}

pub fn run(options: Options) -> Result<ExitCode> {
    let file = options.config.as_deref().map(Config::read).transpose();
    let configured = file.iter().flatten().map(|file| file.log_format).next();
    let format = options.log_format.or(configured).unwrap_or_default();
    super::output::log_as(format, if options.verbose { Level::DEBUG } else { Level::INFO });
    match file.and_then(|file| start(options, file.unwrap_or_default())) {
        // Whatever collects the log expects every line to be JSON.
        Err(error) if format == LogFormat::Json => {
            tracing::error!("{error:#}");
            Ok(ExitCode::FAILURE)
        }
        result => result.map(|()| ExitCode::SUCCESS),
    }
}

fn start(options: Options, file: Config) -> Result<()> {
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
        listen: options.listen.or(file.listen),
        public: options.public || file.public,
        serve: options.serve.unwrap_or(file.serve),
        ..file
    };
    crate::daemon::run(config, settings)
}
