//! Maintenance commands for this repository, run as `cargo xtask`.

mod policies;
mod toolchain;

use std::path::Path;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Task {
    /// Rebuild the committed WebAssembly components
    Policies {
        /// Write nothing, and fail if a committed component differs from the canonical build
        #[arg(long)]
        check: bool,
    },
}

fn main() -> anyhow::Result<()> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is in the workspace");
    match Task::parse() {
        Task::Policies { check } => policies::run(root, check),
    }
}
