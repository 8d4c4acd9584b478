;; The WASI that Rust's standard library imports for wasm32-wasip2, and the calls behind `HashMap::new`,
;; `SystemTime::now` and `eprintln!`. It is spliced into a policy, and traps on a wrong answer.

(import "wasi:io/error@0.2.6" (instance $errors
  (export "error" (type $error (sub resource)))
  (export "[method]error.to-debug-string" (func (param "self" (borrow $error)) (result string)))))
(alias export $errors "error" (type $io-error))
(import "wasi:io/poll@0.2.6" (instance $poll
  (export "pollable" (type $pollable (sub resource)))
  (export "[method]pollable.block" (func (param "self" (borrow $pollable))))))
(alias export $poll "pollable" (type $io-pollable))
(import "wasi:io/streams@0.2.6" (instance $streams
  (export "error" (type $error (eq $io-error)))
  (export "pollable" (type $pollable (eq $io-pollable)))
  (export "input-stream" (type (sub resource)))
  (export "output-stream" (type $stream (sub resource)))
  (type $cases (variant (case "last-operation-failed" (own $error)) (case "closed")))
  (export "stream-error" (type $failure (eq $cases)))
  (export "[method]output-stream.subscribe" (func (param "self" (borrow $stream)) (result (own $pollable))))
  (export "[method]output-stream.check-write"
    (func (param "self" (borrow $stream)) (result (result u64 (error $failure)))))
  (export "[method]output-stream.write"
    (func (param "self" (borrow $stream)) (param "contents" (list u8)) (result (result (error $failure)))))
  (export "[method]output-stream.blocking-flush"
    (func (param "self" (borrow $stream)) (result (result (error $failure)))))))
(alias export $streams "input-stream" (type $input))
(alias export $streams "output-stream" (type $output))
(import "wasi:cli/stdin@0.2.6" (instance
  (export "input-stream" (type $stream (eq $input)))
  (export "get-stdin" (func (result (own $stream))))))
(import "wasi:cli/stdout@0.2.6" (instance
  (export "output-stream" (type $stream (eq $output)))
  (export "get-stdout" (func (result (own $stream))))))
(import "wasi:cli/stderr@0.2.6" (instance $stderr
  (export "output-stream" (type $stream (eq $output)))
  (export "get-stderr" (func (result (own $stream))))))
(import "wasi:cli/terminal-output@0.2.6" (instance $terminals (export "terminal-output" (type (sub resource)))))
(alias export $terminals "terminal-output" (type $terminal))
(import "wasi:cli/terminal-stderr@0.2.6" (instance $is-terminal
  (export "terminal-output" (type $own-terminal (eq $terminal)))
  (export "get-terminal-stderr" (func (result (option (own $own-terminal)))))))
(import "wasi:cli/environment@0.2.6" (instance (export "get-environment" (func (result (list (tuple string string)))))))
(import "wasi:cli/exit@0.2.6" (instance (export "exit" (func (param "status" (result))))))
(import "wasi:clocks/wall-clock@0.2.6" (instance $clock
  (type $fields (record (field "seconds" u64) (field "nanoseconds" u32)))
  (export "datetime" (type $datetime (eq $fields)))
  (export "now" (func (result $datetime)))))
(import "wasi:filesystem/types@0.2.6" (instance $files (export "descriptor" (type (sub resource)))))
(alias export $files "descriptor" (type $descriptor))
(import "wasi:filesystem/preopens@0.2.6" (instance
  (export "descriptor" (type $directory (eq $descriptor)))
  (export "get-directories" (func (result (list (tuple (own $directory) string)))))))
(import "wasi:random/insecure-seed@0.2.6" (instance $seed (export "insecure-seed" (func (result (tuple u64 u64))))))

(core module $heap (memory (export "memory") 1) (data (i32.const 0) "xxxxxxxxxxxxxxxx"))
(core instance $heap (instantiate $heap))
(alias core export $heap "memory" (core memory $memory))
(core func $seed (canon lower (func $seed "insecure-seed") (memory $memory)))
(core func $now (canon lower (func $clock "now") (memory $memory)))
(core func $stderr (canon lower (func $stderr "get-stderr")))
(core func $terminal (canon lower (func $is-terminal "get-terminal-stderr") (memory $memory)))
(core func $subscribe (canon lower (func $streams "[method]output-stream.subscribe")))
(core func $block (canon lower (func $poll "[method]pollable.block")))
(core func $room (canon lower (func $streams "[method]output-stream.check-write") (memory $memory)))
(core func $write (canon lower (func $streams "[method]output-stream.write") (memory $memory)))
(core func $flush (canon lower (func $streams "[method]output-stream.blocking-flush") (memory $memory)))
(core func $drop (canon resource.drop $io-pollable))

(core module $std
  (import "wasi" "memory" (memory 1))
  (import "wasi" "seed" (func $seed (param i32)))
  (import "wasi" "now" (func $now (param i32)))
  (import "wasi" "stderr" (func $stderr (result i32)))
  (import "wasi" "terminal" (func $terminal (param i32)))
  (import "wasi" "subscribe" (func $subscribe (param i32) (result i32)))
  (import "wasi" "block" (func $block (param i32)))
  (import "wasi" "room" (func $room (param i32 i32)))
  (import "wasi" "write" (func $write (param i32 i32 i32 i32)))
  (import "wasi" "flush" (func $flush (param i32 i32)))
  (import "wasi" "drop" (func $drop (param i32)))
  ;; The answer must begin with a zero: the number 0, `none` or `ok`. The next must write its own.
  (func $expect-zero
    (if (i32.load8_u (i32.const 0)) (then unreachable))
    (i32.store8 (i32.const 0) (i32.const 1)))
  (func $start (local $stream i32) (local $ready i32)
    (call $seed (i32.const 0)) (call $expect-zero)
    (call $now (i32.const 0)) (call $expect-zero)
    (call $terminal (i32.const 0)) (call $expect-zero)
    (local.set $ready (call $subscribe (local.tee $stream (call $stderr))))
    (call $block (local.get $ready))
    (call $drop (local.get $ready))
    (call $room (local.get $stream) (i32.const 0)) (call $expect-zero)
    (if (i64.eqz (i64.load (i32.const 8))) (then unreachable))
    (call $write (local.get $stream) (i32.const 64) (i32.const 8) (i32.const 0)) (call $expect-zero)
    (call $flush (local.get $stream) (i32.const 0)) (call $expect-zero))
  (start $start))
(core instance (instantiate $std (with "wasi" (instance
  (export "memory" (memory $memory)) (export "seed" (func $seed)) (export "now" (func $now))
  (export "stderr" (func $stderr)) (export "terminal" (func $terminal)) (export "subscribe" (func $subscribe))
  (export "block" (func $block)) (export "room" (func $room)) (export "write" (func $write))
  (export "flush" (func $flush)) (export "drop" (func $drop))))))
