//! What a client gets.

use std::io::Write;
use std::net::TcpStream;

use serde_json::json;

use crate::support::{ANY_PORT, Daemon, Traffic, assert_contains, emulated, until};

#[test]
fn services_prefixes_and_queries_are_batched_and_no_answer_is_crossed() {
    let daemon = Daemon::with_virtual_gpus(1, ANY_PORT);
    let others = "[[prefixes]]\nname = 'trunk'\nbatch = [1, 16]\nlatency_ms = [20, 22]\nworker = { emulate = true }\n\
                  [[queries]]\nname = 'chain'\nslo_ms = 60000\nstages = [{ service = 'plain' }, { service = 'left' }]\n";
    let head = |name| emulated(name, "prefix = 'trunk'\nlatency_ms = [1, 1]");
    let frontend =
        daemon.serve(&[emulated("plain", ""), head("left"), head("right"), others.into()].concat());
    Traffic::during(
        frontend,
        &[("plain", 1.0), ("left", 2.0), ("right", 2.0), ("chain", 3.0)],
        Traffic::flow,
    );

    let left = daemon.service("left");
    assert!(left.mean_batch > Some(1.0) && left.tally.on_time > 0 && left.emulated, "{left:?}");
    assert_eq!(daemon.workers().len(), 4);
    let (status, metadata) = frontend.send("GET /v2/models/chain/versions/1", "", "");
    assert_eq!(
        (status, &metadata["inputs"]),
        (200, &json!([{"name": "input", "datatype": "FP32", "shape": [-1, -1]}]))
    );
    assert_eq!(frontend.send("GET /v2", "", "").0, 200);
    for (route, body) in [
        ("health/live", json!({"live": true})),
        ("health/ready", json!({"ready": true})),
        ("models/left/ready", json!({"name": "left", "ready": true})),
    ] {
        assert_eq!(frontend.send(&format!("GET /v2/{route}"), "", ""), (200, body));
    }
}

#[test]
fn each_request_s_parameters_reach_the_model_and_no_other_request() {
    let daemon = Daemon::with_virtual_gpus(1, ANY_PORT);
    let frontend = daemon.serve(&emulated("model", "latency_ms = [50, 52]"));
    let input = json!({"name": "input", "datatype": "FP32", "shape": [1, 1], "data": [100]});
    std::thread::scope(|scope| {
        for add in (0..24).map(|number| number % 3 * 10) {
            let request = json!({"inputs": [input], "parameters": {"add": add, "sequence_id": 0}});
            scope.spawn(move || {
                let (status, answer) = frontend.post("model", &request);
                assert_eq!(
                    (status, &answer["outputs"][0]["data"]),
                    (200, &json!([f64::from(100 + add)]))
                );
            });
        }
    });
    assert!(daemon.service("model").mean_batch > Some(1.0));
}

#[test]
fn a_page_of_another_site_cannot_call_a_model() {
    let daemon = Daemon::with_virtual_gpus(1, ANY_PORT);
    let frontend = daemon.serve(&emulated("model", ""));
    let body =
        json!({"inputs": [{"name": "input", "datatype": "FP32", "shape": [1, 1], "data": [1]}]});
    for (origin, status) in [
        ("http://example.org", 403),
        ("null", 403),
        ("http://localhost.example.org", 403),
        ("http://localhost:3000", 200),
    ] {
        let answer = frontend.send(
            "POST /v2/models/model/infer",
            &format!("Origin: {origin}\r\n"),
            &body.to_string(),
        );
        assert_eq!(answer.0, status, "{origin}");
    }
}

#[test]
fn a_bad_request_is_told_what_was_expected_and_spoils_no_other() {
    let daemon = Daemon::with_virtual_gpus(1, ANY_PORT);
    let frontend = daemon.serve(&emulated("model", ""));
    let input = |name, datatype, shape: &[usize]| json!({"name": name, "datatype": datatype, "shape": shape, "data": vec![1; shape.iter().product()]});
    let good = input("input", "FP32", &[1, 2]);
    Traffic::during(frontend, &[("model", 1.0)], |_| {
        for (request, expected) in [
            (
                json!({"inputs": [input("input", "INT64", &[1, 2])]}),
                "must be FP32 of shape [-1, -1]",
            ),
            (json!({"inputs": [input("input", "FP32", &[2])]}), "not FP32 of shape [2]"),
            (json!({"inputs": [input("input", "FP32", &[17, 2])]}), "from 1 to 16, not 17"),
            (json!({"inputs": [input("input", "FP32", &[0, 2])]}), "from 1 to 16, not 0"),
            (json!({"inputs": [input("inptu", "FP32", &[1, 2])]}), "did you mean `input`?"),
            (json!({"inputs": [good, good]}), "given twice"),
            (json!({"inputs": []}), "input `input` is missing"),
            (json!({"inputs": [good], "outputs": [{"name": "x"}]}), "choose from output"),
            (
                json!({"inputs": [good], "parameters": {"sequence_id": 7}}),
                "`sequence_id` is not supported",
            ),
            (
                json!({"inputs": [{"name": "input", "parameters": {"shared_memory_region": "r"}}]}),
                "`shared_memory_region` is not supported",
            ),
            (
                json!({"inputs": [good], "outputs": [{"name": "output", "parameters": {"top": 3}}]}),
                "`top` is not supported",
            ),
            (json!([]), "the JSON is not valid"),
        ] {
            let (status, answer) = frontend.post("model", &request);
            assert_eq!(status, 400, "{request}");
            assert_contains(answer["error"].as_str().unwrap(), expected);
        }
        for _ in 0..10 {
            let refusal = "the model refused it: the emulated model takes no negative numbers";
            assert_eq!(frontend.infer("model", &[1.0, -1.0]), Err((400, refusal.into())));
        }
    });
    let (status, answer) =
        frontend.send("POST /v2/models/model/infer", "Content-Length: 99000000\r\n", "");
    assert_eq!((status, &answer["error"]), (400, &json!("a body may have 64 MiB at most")));
    assert_eq!(
        frontend.infer("modle", &[1.0]),
        Err((404, "there is no model `modle`; did you mean `model`?".into()))
    );
}

#[test]
fn overload_is_answered_with_503_and_passes() {
    let daemon = Daemon::with_virtual_gpus(1, ANY_PORT);
    let frontend = daemon.serve(&emulated(
        "slow",
        "slo_ms = 1500\nbatch = [1]\nlatency_ms = [300]\nworker = { emulate = true, length = 1 }",
    ));
    let statuses: Vec<u16> = std::thread::scope(|scope| {
        let clients: Vec<_> =
            (0..40).map(|_| scope.spawn(|| frontend.infer("slow", &[1.0]))).collect();
        clients
            .into_iter()
            .map(|client| client.join().unwrap().map_or_else(|(status, _)| status, |_| 200))
            .collect()
    });
    assert!(
        statuses.contains(&200)
            && statuses.contains(&503)
            && statuses.iter().all(|status| [200, 503].contains(status)),
        "{statuses:?}"
    );

    let input = json!({"name": "input", "datatype": "FP32", "shape": [1, 1], "data": [1]});
    assert_eq!(
        frontend.post("slow", &json!({"inputs": [input], "parameters": {"timeout": 1000}})).0,
        503
    );
    until("it serves again", || frontend.infer("slow", &[1.0]).is_ok());
}

#[test]
fn bodies_that_are_on_their_way_cannot_take_all_memory() {
    let daemon = Daemon::with_virtual_gpus(1, ANY_PORT);
    let frontend = daemon.serve(&emulated("model", ""));
    let begin = |sent: usize| {
        let mut stream = TcpStream::connect(frontend.0).unwrap();
        let head = "POST /v2/models/model/infer HTTP/1.1\r\nHost: test\r\nContent-Length: 60000000\r\n\r\n";
        // The one that is refused may be cut off.
        _ = stream.write_all(&[head.as_bytes(), &vec![b' '; sent]].concat());
        stream
    };
    let _only_announced = [0; 20].map(begin);
    assert_eq!(frontend.infer("model", &[1.0]), Ok(vec![2.0]));
    assert_eq!(daemon.service("model").tally.dropped, 0);

    let _nearly_sent = [59_000_000; 2].map(begin);
    until("one is refused", || daemon.service("model").tally.dropped == 1);
    assert_eq!(frontend.infer("model", &[1.0]), Ok(vec![2.0]));
}

#[test]
fn many_shapes_and_a_very_long_one_are_served_by_one_gpu() {
    let daemon = Daemon::with_virtual_gpus(1, ANY_PORT);
    let frontend = daemon.serve(&emulated("model", ""));
    for length in (1..40).chain([100_000]) {
        assert_eq!(frontend.infer("model", &vec![1.0; length]), Ok(vec![2.0; length]));
    }
}
