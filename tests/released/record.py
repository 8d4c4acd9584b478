"""Records what a release stores and answers, for every later one to be tested against.

    sudo unshare --uts sh -c 'hostname node && python3 tests/released/record.py target/release/hotberth'

It writes a directory named after the version. Commit that, and never change it.
"""

import contextlib
import json
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
PROGRAM = Path(sys.argv[1]).resolve()
WORK = Path(tempfile.mkdtemp())
ENVIRONMENT = {"PATH": "/usr/bin:/bin", "HOTBERTH_SOCKET": str(WORK / "socket"), "XDG_CACHE_HOME": str(WORK)}
# The clock is set back to 2020, so that the record lies in the past of every machine that reads it.
LOOSE_CLOCK = {"LD_PRELOAD": str(WORK / "clock.so"), "CLOCK_SHIFT": str(WORK / "shift")}

CONFIG = """virtual_gpus = 3
min_run = 0
sample_every = "100ms"
listen = "127.0.0.1:0"
serve = "127.0.0.1:0"
serving_gpus = 1
tenants = [{ name = "lab", weight = 2 }, { name = "default" }]
"""
SERVICE = "[[services]]\nname = 'echo'\nslo_ms = 100\nbatch = [1]\nlatency_ms = [1]\n"
COMPONENTS = {
    "berth": ["berth-learns-who-is-quick", "berth-guards-a-tenants-share", "berth-packs-under-pressure"],
    "colocation": ["colocation-finds-the-cores", "colocation-throttles-a-hog"],
    "nexus": ["serving-survives-failures"],
}
QUESTIONS = [
    "jobs --all",
    "show 1",
    "why 5",
    "gpus",
    "shares",
    "service list",
    "policy list",
    "policy status",
    "policy history",
    "policy shadow",
    "replay",
    "sim --trace trace.csv --cluster 2x4 --policy fifo",
    "compare --trace trace.csv --cluster 2x4 --policy fifo --policy sjf",
    "wait 1",
]
# These describe the machine or take their time, so only the shapes of their answers are kept.
OUTLINED = [
    "/v1/daemon",
    "/v1/cluster",
    "/v1/node",
    "/v1/jobs/5/program",
    "/v1/policy/journal",
    "doctor",
    "reload",
    "hold 5",
    "capacity --services service.toml --gpus 1",
    "capacity --services service.toml --gpus 1 --scale 1",
    "tune --trace trace.csv --cluster 2x4 --policy backfill --budget 2",
    "policy check fifo",
]


def run(command: str) -> str:
    words = [PROGRAM, *command.split()]
    return subprocess.run(words, cwd=WORK, env=ENVIRONMENT, check=True, stdout=subprocess.PIPE, text=True).stdout


def request(method: str, route: str, text: str = "") -> Any:
    with socket.socket(socket.AF_UNIX) as line:
        line.connect(ENVIRONMENT["HOTBERTH_SOCKET"])
        line.sendall(f"{method} {route} HTTP/1.0\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode())
        head, _, body = line.makefile("rb").read().partition(b"\r\n\r\n")
    if b" 200 " not in head:
        sys.exit(f"{route}: {body!r}")
    return json.loads(body)


def post(route: str, body: dict[str, Any]) -> None:
    """Unlike the commands, it leaves this machine's directory and environment out."""
    request("POST", route, json.dumps({"directory": "/", "environment": ["PATH=/usr/bin:/bin"], **body}))


def ask(question: str) -> Any:
    return request("GET", question) if question.startswith("/") else json.loads(run(f"{question} --json"))


def outline(answer: Any) -> Any:
    if isinstance(answer, dict):
        return {key: outline(value) for key, value in answer.items()}
    if isinstance(answer, list):
        return [outline(value) for value in answer[:1]]
    return None if answer is None else type(answer)()


def metrics() -> list[str]:
    """Each name, with those of its labels."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(ask("/v1/daemon")["dashboard_url"].rstrip("/") + "/metrics") as page:
        series = re.findall(r"^(\w+)(\S*)", page.read().decode(), re.MULTILINE)
    return sorted({" ".join([name, *re.findall(r"(\w+)=", labels)]) for name, labels in series})


def submit(script: str, **fields: Any) -> None:
    post("/v1/jobs", {"command": ["sh", "-c", script], **fields})


def until(holds: Callable[[], object]) -> None:
    while not holds():
        time.sleep(0.05)


def await_state(job: int, state: str) -> None:
    until(lambda: json.loads(run(f"show {job} --json"))["state"] == state)


@contextlib.contextmanager
def daemon(state: str) -> Iterator[None]:
    command = [PROGRAM, "daemon", "--config", "config.toml", "--state-dir", state]
    with subprocess.Popen(command, cwd=WORK, env=ENVIRONMENT | LOOSE_CLOCK) as process:
        try:
            until((WORK / "socket").exists)
            yield
        finally:
            process.terminate()


def make_history() -> None:
    run("policy use colocation")
    submit('echo 1/2 > "$HOTBERTH_PROGRESS"; echo hello; sleep 1', name="done", tenant="lab", attributes={"a": "b"})
    submit("exit 3", name="failed", cpus=1, estimate_s=60, time_limit_s=600, gpu_memory_mib=1000, share=True)
    submit("true", name="let down", after=[2])
    await_state(1, "completed")
    run("policy use berth --set patience=12h")
    run("policy shadow sjf")
    post("/v1/services", {"text": SERVICE + "worker = { emulate = true }"})
    until(lambda: json.loads(run("gpus --json"))[2]["serving"])
    run("drain 1 --reason fan")
    submit('[ "$HOTBERTH_ATTEMPT" = 1 ] && sleep 60; sleep 3; exit 7', name="outlasts", interrupt="checkpoint")
    await_state(4, "running")
    submit("echo released", name="held", hold=True)
    submit("true", name="follows", after=[5], array=2)
    time.sleep(1)
    submit("true", name="urgent", urgent=True)
    await_state(8, "completed")
    await_state(4, "running")


def flags(command: str = "") -> Iterator[str]:
    """Each command, with its flags."""
    usage = run(f"{command} --help")
    own = re.findall(r"^ +(?:(-\w), )?(--[\w-]+)", usage, re.MULTILINE)
    yield f"{command.strip()}: {' '.join(flag for forms in own for flag in forms if flag)}"
    below = usage.partition("Commands:\n")[2].partition("\n\n")[0]
    for name in re.findall(r"^  (?!help)([\w-]+)", below, re.MULTILINE):
        yield from flags(f"{command} {name}")


def main() -> None:
    out = HERE / run("--version").split()[1]
    (WORK / "config.toml").write_text(CONFIG)
    (WORK / "shift").write_text(str(1_600_000_000 - int(time.time())))
    subprocess.run(["cc", "-shared", "-fPIC", "-o", WORK / "clock.so", HERE / "../support/clock.c"], check=True)
    shutil.copy(HERE / "../../examples/trace.csv", WORK)
    with daemon("state"):
        make_history()
    until(lambda: (WORK / "state/attempts/4-2.exit").read_text().strip())
    transient = shutil.ignore_patterns("attach", "ballast", "code", "lock", "progress", "*.sock", "worker-*")
    for copy in out / "state", WORK / "copy":
        shutil.copytree(WORK / "state", copy, ignore=transient)
    (WORK / "service.toml").write_text(SERVICE + "rate = 10\n")
    for name in "config.toml", "service.toml", "trace.csv":
        shutil.copy(WORK / name, out)

    with daemon("copy"):
        (out / "metrics.txt").write_text("\n".join(metrics()) + "\n")
        answers = {question: ask(question) for question in QUESTIONS}
        outlines = {question: outline(ask(question)) for question in OUTLINED}
    (out / "answers.json").write_text(json.dumps(answers, indent=1) + "\n")
    (out / "outlines.json").write_text(json.dumps(outlines, indent=1) + "\n")
    (out / "commands.txt").write_text("\n".join(flags()) + "\n")

    (out / "scenarios").mkdir()
    hashes = {policy["name"]: policy["hash"] for policy in answers["policy list"]}
    for policy, names in COMPONENTS.items():
        for name in names:
            text = (HERE / f"../scenarios/{name}.toml").read_text()
            text = text.replace(f'policy = "{policy}"', f'policy = "../state/policies/{hashes[policy]}.wasm"')
            # A swap would bring in a later release's policy.
            lines = [line for line in text.splitlines(keepends=True) if '"swap"' not in line]
            (out / f"scenarios/{name}.toml").write_text("".join(lines))
    run(f"policy test {out}/scenarios --update")


try:
    main()
finally:
    shutil.rmtree(WORK)
