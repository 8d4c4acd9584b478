"""Checks hotberth against the GPUs of this machine, with a private daemon for each check.

It needs Python 3.9, the NVIDIA driver, and one whole GPU that nothing else is using.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
LOAD = [sys.executable, str(HERE / "load.py")]
PATIENCE_S = 180


class Failure(Exception):
    """hotberth or the driver did not do what was expected."""


def expect(holds: object, otherwise: object) -> None:
    if not holds:
        raise Failure(otherwise)


def until(what: str, holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not holds():
        expect(time.monotonic() < deadline, f"gave up waiting until {what}")
        time.sleep(0.1)


class Host:
    def __init__(self, program: Path, directory: Path) -> None:
        self.program, self.directory = program, directory

    def run(self, *arguments: str) -> str:
        environment = {**os.environ, "HOTBERTH_SOCKET": str(self.directory / "socket")}
        command = [str(self.program), *arguments]
        result = subprocess.run(command, cwd=self.directory, env=environment, capture_output=True, text=True)
        expect(result.returncode == 0, result.stderr.strip())
        return result.stdout.strip()

    def gpus(self) -> Any:
        return json.loads(self.run("gpus", "--json"))

    def free_gpus(self) -> list[str]:
        return [gpu["uuid"] for gpu in self.gpus() if gpu["health"] == "ready" and not gpu["jobs"]]

    def job(self, job: str) -> Any:
        found = json.loads(self.run("show", job, "--json"))
        expect(found["state"] != "failed", f"job {job} failed: {found['reason']}\n{self.run('logs', job)}")
        expect("runs on" not in (found["reason"] or ""), found["reason"])
        return found

    def keep_one_gpu(self) -> str:
        """Fills all the others with a job that does nothing, and returns the one that is left."""
        expect(self.free_gpus(), f"no GPU is free:\n{self.run('gpus')}")
        self.run("submit", f"--gpus={len(self.free_gpus()) - 1}", "--", "sleep", "3600")
        return self.free_gpus()[0]

    def start_load(self, *flags: str, load: list[str] = LOAD) -> str:
        job = self.run("submit", *flags, "--", *load)
        until("the job works", lambda: self.job(job) and "working on" in self.run("logs", job))
        return job

    def finish(self, job: str) -> Any:
        (self.directory / "done").touch()
        until("the job completes", lambda: self.job(job)["state"] == "completed")
        return self.job(job)


@contextmanager
def daemon(program: Path, policy: Path) -> Iterator[Host]:
    with tempfile.TemporaryDirectory(prefix="hotberth-check-") as name:
        host = Host(program, Path(name))
        config, log = host.directory / "config.toml", host.directory / "daemon.log"
        config.write_text("state_dir = 'state'\nsocket = 'socket'\nmin_run = 0\nwarm_up = '5s'\nsample_every = '1s'")
        with log.open("w") as errors:
            process = subprocess.Popen([program, "daemon", "--config", config, "--policy", policy], stderr=errors)
        try:
            until("the daemon is ready", lambda: process.poll() is not None or "ready, with" in log.read_text())
            expect(process.poll() is None, log.read_text().strip())
            yield host
        finally:
            if process.poll() is None:
                if left := [str(job["id"]) for job in json.loads(host.run("jobs", "--json"))]:
                    host.run("cancel", *left)
                until("the jobs have ended", lambda: host.run("jobs", "--json") == "[]")
                process.terminate()
            process.wait()


def placement(host: Host, gpu: str, _policy: Path) -> str:
    job = host.start_load()
    seen = host.run("logs", job).split()[-1]
    expect(gpu.endswith(seen), f"the job was given {gpu} and CUDA gave it {seen}")
    host.finish(job)
    return f"CUDA and NVML agree on {gpu}"


def profile(host: Host, _gpu: str, _policy: Path) -> str:
    job = host.start_load()
    until("it has warmed up", lambda: (host.job(job)["profile"] or {}).get("warming_up") is False)
    found = host.finish(job)["profile"]
    expect((found["gpu_percent"] or 0) > 30 and (found["gpu_memory_mib"] or 0) > 1024, found)
    return str(found)


def restart(host: Host, _gpu: str, _policy: Path) -> str:
    job = host.start_load("--interrupt=restart")
    urgent = host.start_load("--urgent")
    expect(host.job(job)["state"] == "waiting", host.run("jobs"))
    host.finish(urgent)
    return f"the GPU was handed on after {host.finish(job)['profile']['stop_cost_s']} s"


def freeze(host: Host, gpu: str, _policy: Path, load: list[str] = LOAD) -> str:
    job = host.start_load("--interrupt=freeze", load=load)
    urgent = host.run("submit", "--urgent", "--", "sleep", "3600")
    until("it is frozen", lambda: host.job(job)["frozen"])
    used = next(listed["used_mib"] for listed in host.gpus() if listed["uuid"] == gpu)
    expect(used < 512, f"{used} MiB are still in use")
    host.run("cancel", urgent)
    until("it works again", lambda: host.job(job)["profile"]["resume_cost_s"])
    found = host.finish(job)["profile"]
    expect(host.run("logs", job).count("working on") == 1, "it was started again")
    return f"frozen in {found['stop_cost_s']} s, and seen working {found['resume_cost_s']} s after its thaw began"


def sharing(host: Host, gpu: str, policy: Path) -> str:
    host.run("policy", "use", str(policy), "--set", "mode=pack")
    jobs = [host.start_load("--share", "--gpu-memory=2G") for _ in range(2)]
    until("both are marked", lambda: all((host.job(job)["profile"] or {}).get("shared") for job in jobs))
    expect(all(host.finish(job)["runs"][0]["gpu_uuids"] == [gpu] for job in jobs), host.run("jobs", "--all"))
    return "two jobs ran on one GPU"


def foreign_process(host: Host, gpu: str, _policy: Path) -> str:
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": gpu}
    stranger = subprocess.Popen(LOAD, cwd=host.directory, env=environment, stdout=subprocess.DEVNULL)
    try:
        until("its GPU is withheld", lambda: gpu not in host.free_gpus())
        shown = host.run("gpus").splitlines()[-1]
    finally:
        stranger.kill()
        stranger.wait()
    until("its GPU is back", lambda: gpu in host.free_gpus())
    return shown


def pytorch(host: Host, gpu: str, policy: Path) -> str:
    return freeze(host, gpu, policy, load=[*LOAD, "--pytorch"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hotberth", type=Path, default=HERE / "hotberth")
    parser.add_argument("--policy", type=Path, default=HERE / "pushy.wasm")
    parser.add_argument("--no-pytorch", action="store_true", help="leave out the check that needs PyTorch")
    arguments = parser.parse_args()
    program, policy = arguments.hotberth.resolve(), arguments.policy.resolve()

    checks: list[Callable[[Host, str, Path], str]] = [placement, profile, restart, freeze, sharing, foreign_process]
    if not arguments.no_pytorch:
        checks.append(pytorch)
    failed = 0
    for check in checks:
        try:
            with daemon(program, policy) as host:
                print(f"ok      {check.__name__}: {check(host, host.keep_one_gpu(), policy)}", flush=True)
        except Failure as failure:
            failed += 1
            print(f"FAILED  {check.__name__}: {failure}", flush=True)
    print(f"{len(checks) - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
