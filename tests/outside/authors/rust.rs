//! The Rust templates and examples.

use std::process::Command;

use crate::support::{Desk, PROGRAM, assert_contains, repository, succeeds};

fn cargo(desk: &Desk, directory: &str, arguments: &str) -> String {
    let mut cargo = Command::new("cargo");
    let shared = desk.policy("");
    cargo
        .envs(shared.get_envs().filter_map(|(name, value)| Some((name, value?))))
        .env("HOTBERTH", PROGRAM);
    succeeds(cargo.args(arguments.split(' ')).current_dir(desk.path(directory)))
}

#[test]
fn the_job_template_is_tested_natively_and_with_insta_and_shows_its_mistakes() {
    let desk = Desk::default();
    desk.run("new jobs");
    cargo(&desk, "jobs", "fmt --check");
    desk.write(
        "jobs/Cargo.toml",
        desk.read("jobs/Cargo.toml") + "[dev-dependencies]\ninsta = '1'\n",
    );
    let with_insta = r#"
        #[test]
        fn decisions() {
            let story = hotberth_sdk::testing::story("scenarios/queue.toml");
            insta::with_settings!({ snapshot_path => "../scenarios", prepend_module_to_snapshot => false }, {
                insta::assert_snapshot!("queue", story);
            });
        }"#;
    desk.write("jobs/src/tests.rs", desk.read("jobs/src/tests.rs") + with_insta);
    assert_contains(&cargo(&desk, "jobs", "test"), "2 passed");

    let built = std::fs::read(desk.run("build jobs")).unwrap();
    desk.edit("jobs/src/lib.rs", "export_policy!(Scheduler)", "export_policy!(Other)");
    assert_contains(&desk.refused("test jobs"), "src/lib.rs:37");
    desk.edit("jobs/src/lib.rs", "hotberth_sdk::export_policy!(Other);", "");
    assert_contains(&desk.refused("build jobs"), "compiles, but is no usable policy");
    assert_eq!(std::fs::read(desk.path("jobs/jobs.wasm")).unwrap(), built);

    desk.edit(
        "jobs/src/lib.rs",
        "#[cfg(test)]",
        "hotberth_sdk::export_policy!(Scheduler);\n#[cfg(test)]",
    );
    desk.edit("jobs/src/lib.rs", "true => job.submitted,", "true => panic!(\"no hurry\"),");
    assert_contains(&desk.refused("test jobs"), "panicked at src/lib.rs:26:21: no hurry");
}

#[test]
fn the_serving_template_passes_everything() {
    let desk = Desk::default();
    desk.run("new serve --serving");
    std::fs::remove_dir_all(desk.path("serve/hotberth-sdk")).unwrap();
    desk.run("test serve");
    desk.run("check serve/serve.wasm");
    cargo(&desk, "serve", "fmt --check");
    assert_contains(&cargo(&desk, "serve", "test"), "1 passed");
}

#[test]
fn every_example_passes_its_scenarios_and_the_check() {
    let examples = repository("examples/policies").read_dir().unwrap().map(|it| it.unwrap().path());
    let examples: Vec<_> = examples.filter(|path| path.join("Cargo.toml").exists()).collect();
    assert!(!examples.is_empty());
    let desk = Desk::default();
    for example in examples {
        succeeds(desk.policy("test").arg(&example));
        succeeds(desk.policy("check --out .").arg(&example));
    }
}
