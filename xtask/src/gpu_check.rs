//! Packs all that is needed to check hotberth on a machine that has a GPU and no Rust.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

const FILES: [&str; 3] =
    ["xtask/gpu-check/check.py", "xtask/gpu-check/load.py", "tests/components/pushy.wasm"];

pub fn run(root: &Path, out: Option<PathBuf>) -> Result<()> {
    let built = Command::new(env!("CARGO"))
        .args(["build", "--release", "--locked"])
        .current_dir(root)
        .status();
    ensure!(built.context("cannot run cargo")?.success(), "hotberth does not compile");
    let target = crate::target_dir(root);
    let out = out.unwrap_or_else(|| target.join("gpu-check"));
    fs::create_dir_all(&out).with_context(|| format!("cannot make {}", out.display()))?;
    for file in
        FILES.map(|file| root.join(file)).into_iter().chain([target.join("release/hotberth")])
    {
        let copied = fs::copy(&file, out.join(file.file_name().unwrap_or_default()));
        copied.with_context(|| format!("cannot copy {}", file.display()))?;
    }
    println!(
        "Copy {} to the machine with the GPU, and run `python3 check.py` there.",
        out.display()
    );
    Ok(())
}
