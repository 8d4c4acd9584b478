//! `policy new`, and how `policy build` comes by a toolchain. Scripts stand in for the installers.

use std::process::Command;

use crate::support::{Desk, assert_contains, fails, succeeds};

#[test]
fn every_template_is_short_and_named_after_its_directory() {
    let desk = Desk::default();
    for (name, flags, source, manifest) in [
        ("a", "", "src/lib.rs", "Cargo.toml"),
        ("b", "--serving", "src/lib.rs", "Cargo.toml"),
        ("c", "--python", "policy.py", "pyproject.toml"),
        ("d", "--python --serving", "policy.py", "pyproject.toml"),
    ] {
        assert_contains(
            &desk.run(&format!("new deep/{name} {flags}")),
            &format!("deep/{name}/{source}"),
        );
        let [source, manifest] =
            [source, manifest].map(|it| desk.read(&format!("deep/{name}/{it}")));
        assert!(source.lines().count() < 40);
        assert_contains(&manifest, &format!("name = \"{name}\""));
        assert!(!format!("{source}{manifest}").contains("{{"));
    }
}

#[test]
fn new_overwrites_nothing() {
    let desk = Desk::default();
    desk.write("mine/src/lib.rs", "my work");
    assert_contains(&desk.refused("new mine"), "already has src/lib.rs");
    assert_eq!(desk.path("mine").read_dir().unwrap().count(), 1);

    desk.write("repository/.gitignore", "my rules");
    succeeds(desk.policy("new .").current_dir(desk.path("repository")));
    assert_eq!(desk.read("repository/.gitignore"), "my rules");
    assert_contains(&desk.read("repository/Cargo.toml"), "name = \"repository\"");
    assert_contains(&desk.refused("new repository --python"), "already has");

    assert_contains(&desk.refused("new 2027.plans"), "--name");
    assert!(!desk.path("2027.plans").exists());
    desk.run("new 2027.plans --name plans");
    assert_contains(&desk.refused("build mine"), "holds no policy");
    assert_contains(&desk.refused("build other"), "hotberth policy new other");
}

/// A machine that has no programs but those in `bin`.
fn build_with_only_scripts(desk: &Desk) -> Command {
    let mut build = desk.policy("build mine");
    build.env("PATH", desk.path("bin")).env("XDG_CACHE_HOME", desk.path("cache"));
    build.env("DESK", desk.path(""));
    build
}

fn machine(rustc_version: &str, rustup: &str) -> Desk {
    let desk = Desk::default();
    desk.run("new mine");
    let rustc = |version| {
        format!(r#"[ "$1" = --version ] && echo rustc {version} || echo "$DESK/default""#)
    };
    desk.write_script("bin/rustc", &rustc(rustc_version));
    desk.write_script("other/bin/rustc", &rustc("1.200.0"));
    desk.write_script("bin/rustup", rustup);
    for (directory, name) in [("bin", "default"), ("other/bin", "other"), ("conda/bin", "conda")] {
        desk.write_script(
            &format!("{directory}/cargo"),
            &format!("echo {name} cargo $* >&2; exit 1"),
        );
    }
    for toolchain in ["other", "conda"] {
        desk.write(&format!("{toolchain}/lib/rustlib/wasm32-unknown-unknown/lib"), "");
    }
    desk
}

#[test]
fn build_takes_the_first_recent_toolchain_that_has_a_target() {
    let others = r#"echo "stable (default) $DESK/default"; echo "nightly $DESK/other""#;
    for (version, expected) in [
        ("1.200.0", "default cargo build --release --lib --target wasm32-wasip2"),
        ("1.80.1", "other cargo build --release --lib --target wasm32-unknown-unknown"),
    ] {
        let desk = machine(version, others);
        desk.write("default/lib/rustlib/wasm32-wasip2/lib", "");
        fails(&mut build_with_only_scripts(&desk), expected);
    }
}

#[test]
fn build_installs_a_toolchain_and_says_so() {
    let adds = r#"[ "$1" = target ] && /bin/mkdir -p "$DESK/default/lib/rustlib/$3""#;
    let desk = machine("1.200.0", adds);
    fails(
        &mut build_with_only_scripts(&desk),
        "rustup target add wasm32-unknown-unknown\ndefault cargo",
    );

    let desk = machine("1.200.0", "echo offline >&2; exit 1");
    desk.write_script("bin/micromamba", r#"/bin/cp -r "$DESK/conda" "$7""#);
    fails(
        &mut build_with_only_scripts(&desk),
        "rust-std-wasm32-unknown-unknown=1.96.0\nconda cargo",
    );
    desk.write_script("bin/micromamba", "exit 1");
    fails(&mut build_with_only_scripts(&desk), "conda cargo");
}

#[test]
fn an_installer_that_hangs_is_given_up_on_and_the_commands_are_printed() {
    let desk = machine("1.200.0", r#"[ "$1" = target ] && exec /bin/sleep 600"#);
    let mut build = build_with_only_scripts(&desk);
    build.env("HOTBERTH_INSTALL_TIMEOUT", "1");
    fails(
        &mut build,
        "    rustup target add wasm32-unknown-unknown\n        # it had not finished",
    );
    fails(
        &mut build,
        "rust-std-wasm32-unknown-unknown=1.96.0\n        # that program is not installed",
    );

    desk.run("new snake --python");
    let mut build = desk.policy("build snake");
    build.env("PATH", desk.path("bin")).env("XDG_CACHE_HOME", desk.path("cache"));
    fails(&mut build, "pip install componentize-py==");
}
