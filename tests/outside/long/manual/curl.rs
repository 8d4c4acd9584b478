//! Sends the request that a `curl` command stands for, since the tests do not require curl.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::path::Path;

use crate::support::Daemon;

/// Where a daemon takes inference requests by default. A test's daemon has a free port instead.
const FRONTEND: &str = "127.0.0.1:8000";

/// Returns the response. Unlike curl, it fails unless the status means success.
pub fn run(daemon: &Daemon, command: &str) -> String {
    let mut words = shlex::split(command).unwrap().into_iter().skip(1);
    let (mut socket, mut body, mut url) = (None, None, String::new());
    while let Some(word) = words.next() {
        match &*word {
            "--unix-socket" => socket = words.next(),
            "-d" => body = words.next(),
            flag if flag.starts_with('-') => panic!("teach {} the flag `{flag}`", file!()),
            _ => url = word,
        }
    }
    let (host, path) = url.trim_start_matches("http://").split_once('/').unwrap();
    let head = format!("/{path} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n");
    let request = match body {
        None => format!("GET {head}\r\n"),
        // curl gives this type to any body, even to JSON.
        Some(body) => format!(
            "POST {head}Content-Type: application/x-www-form-urlencoded\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        ),
    };
    let response = match socket {
        Some(socket) => {
            assert_eq!(daemon.path("socket"), Path::new(&socket), "it is not the test's socket");
            exchange(UnixStream::connect(socket).unwrap(), &request)
        }
        None => {
            assert_eq!(host, FRONTEND, "it is not the daemon's address");
            exchange(TcpStream::connect(daemon.frontend().0).unwrap(), &request)
        }
    };
    assert!(response.starts_with("HTTP/1.1 2"), "`{command}` got:\n{response}");
    response
}

fn exchange(mut stream: impl Read + Write, request: &str) -> String {
    let mut response = String::new();
    stream.write_all(request.as_bytes()).unwrap();
    stream.read_to_string(&mut response).unwrap();
    response
}
