//! Components that import WASI get a closed, deterministic one.
//!
//! Each test puts a second core module beside a real policy. Its start function calls WASI and traps
//! unless the answers are as promised.

use hotberth::sandbox::{BUNDLED, LoadError};

use crate::support::{assert_contains, sandbox};

const IMPORTS: &str = r#"
  (import "wasi:clocks/monotonic-clock@0.2.3" (instance $clock (export "now" (func (result u64)))))
  (import "wasi:random/random@0.2.3" (instance $random (export "get-random-bytes" (func (param "len" u64) (result (list u8))))))
  (import "wasi:cli/environment@0.2.3" (instance $environment (export "get-environment" (func (result (list (tuple string string)))))))
  (import "wasi:cli/exit@0.2.3" (instance $exit (export "exit" (func (param "status" (result))))))
  (import "wasi:sockets/instance-network@0.2.3" (instance $sockets
    (export "network" (type $network (sub resource)))
    (export "instance-network" (func (result (own $network))))))
  (import "wasi:io/streams@0.2.3" (instance $streams
    (export "output-stream" (type $stream (sub resource)))
    (export "[method]output-stream.blocking-write-and-flush" (func (param "self" (borrow $stream)) (param "contents" (list u8)) (result (result))))))
  (alias export $streams "output-stream" (type $output))
  (import "wasi:cli/stderr@0.2.3" (instance $stderr
    (export "output-stream" (type $stream (eq $output)))
    (export "get-stderr" (func (result (own $stream))))))

  (core module $heap
    (memory (export "memory") 1)
    (func (export "realloc") (param i32 i32 i32 i32) (result i32) (i32.const 1024))
    (data (i32.const 1024) "xxxxxxxx"))
  (core instance $heap (instantiate $heap))
  (alias core export $heap "memory" (core memory $memory))
  (alias core export $heap "realloc" (core func $realloc))
  (core func $now (canon lower (func $clock "now")))
  (core func $random (canon lower (func $random "get-random-bytes") (memory $memory) (realloc $realloc)))
  (core func $environment (canon lower (func $environment "get-environment") (memory $memory) (realloc $realloc)))
  (core func $exit (canon lower (func $exit "exit")))
  (core func $network (canon lower (func $sockets "instance-network")))
  (core func $stderr (canon lower (func $stderr "get-stderr")))
  (core func $write (canon lower (func $streams "[method]output-stream.blocking-write-and-flush") (memory $memory)))
"#;

fn load(start: &str) -> Result<String, LoadError> {
    let calls = ["now", "random", "environment", "exit", "network", "stderr", "write"];
    let wiring: String =
        calls.iter().map(|name| format!(r#"(export "{name}" (func ${name}))"#)).collect();
    let probe = format!(
        r#"{IMPORTS}
        (core module $probe
          (import "host" "memory" (memory 1))
          (import "host" "now" (func $now (result i64)))
          (import "host" "random" (func $random (param i64 i32)))
          (import "host" "environment" (func $environment (param i32)))
          (import "host" "exit" (func $exit (param i32)))
          (import "host" "network" (func $network (result i32)))
          (import "host" "stderr" (func $stderr (result i32)))
          (import "host" "write" (func $write (param i32 i32 i32) (result i32)))
          (table 1 funcref)
          (func $zero (param i64) (if (i64.ne (local.get 0) (i64.const 0)) (then unreachable)))
          (func $start {start})
          (start $start))
        (core instance (instantiate $probe (with "host" (instance (export "memory" (memory $memory)) {wiring}))))"#
    );
    load_beside_fifo(&probe)
}

fn load_beside_fifo(probe: &str) -> Result<String, LoadError> {
    let policy = wasmprinter::print_bytes(BUNDLED[0].1).unwrap();
    let both = format!("{}{probe})", policy.trim_end().strip_suffix(')').unwrap());
    sandbox()
        .compile(wat::parse_str(both).unwrap().into())
        .map(|component| component.description.name.clone())
}

#[test]
fn time_randomness_and_the_environment_are_blank_and_output_is_taken() {
    let start = "
        (call $zero (call $now))
        (call $random (i64.const 8) (i32.const 0))
        (call $zero (i64.load (i32.const 1024)))
        (call $zero (i64.sub (i64.load32_u (i32.const 4)) (i64.const 8)))
        (call $environment (i32.const 0))
        (call $zero (i64.load32_u (i32.const 4)))
        (call $zero (i64.extend_i32_u (call $write (call $stderr) (i32.const 1024) (i32.const 8))))";
    assert_eq!(load(start).unwrap(), "fifo");
}

#[test]
fn the_rest_is_out_of_reach_or_capped() {
    let cases = [
        (
            "(drop (call $network))",
            "wasi:sockets/instance-network@0.2.3#instance-network, which the sandbox does not offer",
        ),
        ("(call $exit (i32.const 0))", "wasi:cli/exit@0.2.3#exit"),
        ("(call $random (i64.const -1) (i32.const 0))", "asked the host for too much"),
        ("(drop (table.grow (ref.null func) (i32.const 2000000)))", "table elements"),
    ];
    for (start, expected) in cases {
        assert_contains(&load(start).unwrap_err().to_string(), expected);
    }
}

#[test]
fn what_rust_imports_for_wasip2_is_there() {
    assert_eq!(load_beside_fifo(include_str!("wasip2.wat")).unwrap(), "fifo");
}
