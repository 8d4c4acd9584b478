//! Finds or installs a Rust toolchain that can build for WebAssembly.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

pub const TARGET: &str = "wasm32-unknown-unknown";
const CANONICAL_VERSION: &str = "1.96.0";

pub enum Toolchain {
    /// conda-forge's build of one version, in this directory. It gives the committed bytes.
    Canonical(PathBuf),
    /// Whatever `cargo` is. It gives the same decisions, but other bytes.
    Ambient,
}

impl Toolchain {
    pub fn find() -> Result<Self> {
        let prefix = cache_dir()?.join(format!("rust-{CANONICAL_VERSION}"));
        if has_target(&prefix) {
            return Ok(Self::Canonical(prefix));
        }
        if Command::new("micromamba").arg("--version").output().is_ok() {
            install(&prefix)?;
            return Ok(Self::Canonical(prefix));
        }
        let sysroot = Command::new("rustc")
            .args(["--print", "sysroot"])
            .output()
            .context("cannot run rustc")?;
        if has_target(Path::new(String::from_utf8_lossy(&sysroot.stdout).trim())) {
            return Ok(Self::Ambient);
        }
        bail!(
            "no toolchain has the {TARGET} target: install micromamba, or run `rustup target add {TARGET}`"
        )
    }

    pub fn cargo(&self) -> Result<Command> {
        let Self::Canonical(prefix) = self else { return Ok(Command::new("cargo")) };
        let mut cargo = Command::new(prefix.join("bin/cargo"));
        cargo.env("RUSTC", prefix.join("bin/rustc"));
        // conda-forge's rustc would look for conda's C compiler to link build scripts.
        cargo.env("CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER", "cc");
        let path = env::var_os("PATH").unwrap_or_default();
        cargo.env(
            "PATH",
            env::join_paths([prefix.join("bin")].into_iter().chain(env::split_paths(&path)))?,
        );
        Ok(cargo)
    }
}

pub fn home() -> Result<PathBuf> {
    env::home_dir().context("cannot find the home directory: set HOME")
}

fn cache_dir() -> Result<PathBuf> {
    let base = env::var_os("XDG_CACHE_HOME")
        .map_or_else(|| home().map(|home| home.join(".cache")), |dir| Ok(dir.into()))?;
    Ok(base.join("hotberth"))
}

fn has_target(sysroot: &Path) -> bool {
    sysroot.join("lib/rustlib").join(TARGET).is_dir()
}

fn install(prefix: &Path) -> Result<()> {
    eprintln!("installing Rust {CANONICAL_VERSION} for {TARGET} in {}", prefix.display());
    let status = Command::new("micromamba")
        .args(["create", "--yes", "--quiet", "--channel", "conda-forge", "--prefix"])
        .arg(prefix)
        .args([
            format!("rust={CANONICAL_VERSION}"),
            format!("rust-std-{TARGET}={CANONICAL_VERSION}"),
        ])
        .status()?;
    ensure!(status.success(), "micromamba could not install the toolchain");
    Ok(())
}
