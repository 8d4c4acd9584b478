//! The blocks and commands of the manual that `cargo test` does not run. All others do run.

use std::fs;

use super::page::{Block, Page, Step};
use crate::support::repository;

/// What is left out. A block or a command is named by a piece of its text, which must occur in
/// only one block of the page.
enum Part {
    Page,
    Block(&'static str),
    Command(&'static str),
}

/// What it needs, and the stage of `.ci/run` that has this and tests the same thing.
struct Reason {
    needs: &'static str,
    stage: Option<&'static str>,
}

const fn stage(stage: &'static str, needs: &'static str) -> Reason {
    Reason { needs, stage: Some(stage) }
}

const fn no_stage(needs: &'static str) -> Reason {
    Reason { needs, stage: None }
}

const BUILD: Reason = stage("packaging", "a build of the program");
const CARGO_TEST: Reason = stage("test", "cargo, which is running this test");
const KUBERNETES: Reason = stage("kubernetes", "Kubernetes");
const SLURM: Reason = stage("slurm", "Slurm");
const SYSTEMD: Reason = stage("guest", "root and systemd");
const TOOLCHAIN: Reason = stage("authors", "a WebAssembly toolchain");

#[rustfmt::skip]
const OMISSIONS: &[(&str, Part, Reason)] = &[
    ("README.md", Part::Block("cargo test --workspace"), CARGO_TEST),
    ("README.md", Part::Command("cargo install"), BUILD),
    ("docs/README.md", Part::Command("policy build mine"), TOOLCHAIN),
    ("docs/README.md", Part::Command("policy test mine"), TOOLCHAIN),
    ("docs/coming-from-slurm.md", Part::Block("snakemake --executor"), stage("workflows", "Snakemake")),
    ("docs/dashboard.md", Part::Command("ssh -L"), no_stage("a second machine")),
    ("docs/development.md", Part::Block(".ci/run lint"), CARGO_TEST),
    ("docs/development.md", Part::Block("FAULT_STEPS="), CARGO_TEST),
    ("docs/development.md", Part::Block("GUEST_IMAGE="), stage("guest", "root and an emulated machine")),
    ("docs/development.md", Part::Block("xtask gpu-check"), stage("pytorch", "cargo and Python")),
    ("docs/gpus.md", Part::Command("systemctl"), SYSTEMD),
    ("docs/gpus.md", Part::Command("nvidia-smi --gpu-reset"), no_stage("a real GPU")),
    ("docs/installing.md", Part::Block("packaging/build"), stage("packages", "dpkg and a build")),
    ("docs/installing.md", Part::Block("apt install"), SYSTEMD),
    ("docs/installing.md", Part::Block("tar -xf"), stage("packages", "root")),
    ("docs/interactive.md", Part::Block("(Pdb)"), stage("root", "Python's debugger")),
    ("docs/kubernetes.md", Part::Block("helm install"), KUBERNETES),
    ("docs/kubernetes.md", Part::Block("packaging/kubernetes/rbac.yaml"), KUBERNETES),
    ("docs/kubernetes.md", Part::Block("--kubeconfig"), KUBERNETES),
    ("docs/kubernetes.md", Part::Block("create configmap"), KUBERNETES),
    ("docs/kubernetes.md", Part::Block(".ci/run kubernetes"), KUBERNETES),
    ("docs/performance.md", Part::Block("cargo bench"), no_stage("a release build and an idle machine")),
    ("docs/shipping-policies.md", Part::Block("policy push"), stage("registry", "an OCI registry")),
    ("docs/site-rules.md", Part::Block("policy test examples/"), TOOLCHAIN),
    ("docs/slurm.md", Part::Block("hotberth slurm --observe"), SLURM),
    ("docs/slurm.md", Part::Block("hotberth why 4711"), SLURM),
    ("docs/slurm.md", Part::Block("install -d"), SLURM),
    ("docs/slurm.md", Part::Block("compare --slurm"), SLURM),
    ("docs/slurm.md", Part::Block("sacctmgr add"), SLURM),
    ("docs/slurm.md", Part::Block(".ci/run slurm"), SLURM),
    ("docs/testing-policies.md", Part::Block("policy check mine"), TOOLCHAIN),
    ("docs/traces.md", Part::Command("sacct -"), SLURM),
    ("docs/writing-a-policy.md", Part::Page, TOOLCHAIN),
];

impl Part {
    fn covers(&self, block: &Block, step: &Step) -> bool {
        match self {
            Self::Page => true,
            Self::Block(piece) => block.text.contains(piece),
            Self::Command(piece) => step.command.contains(piece),
        }
    }
}

pub fn is_omitted(page: &Page, block: &Block, step: &Step) -> bool {
    OMISSIONS.iter().any(|(name, part, _)| *name == page.name && part.covers(block, step))
}

#[test]
fn each_omission_names_one_block_and_a_stage_that_exists() {
    let (script, mut stale) = (fs::read_to_string(repository(".ci/run")).unwrap(), Vec::new());
    for (name, part, Reason { needs, stage }) in OMISSIONS {
        let is_named = |block: &&Block| block.steps().iter().any(|step| part.covers(block, step));
        match (part, Page::read(name).shell_blocks().filter(is_named).count()) {
            (_, 1) | (Part::Page, 2..) => {}
            (Part::Page, _) => stale.push(format!("{name} has no commands")),
            (Part::Block(piece) | Part::Command(piece), count) => {
                stale
                    .push(format!("{name} has {count} blocks with `{piece}`, which needs {needs}"));
            }
        }
        let unknown = stage.filter(|stage| !script.contains(&format!("\nstage_{stage}()")));
        stale.extend(unknown.map(|stage| format!("there is no stage `{stage}`")));
    }
    assert!(stale.is_empty(), "mend the table in {}:\n{}", file!(), stale.join("\n"));
}
