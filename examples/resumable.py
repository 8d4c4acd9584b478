"""Distributed training that saves itself when it is preempted, and carries on where it left off.

hotberth submit --gpus 2 --interrupt checkpoint -- torchrun --nproc-per-node=2 resumable.py
"""

import argparse
import os
import signal
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--pause", type=float, default=0.01, help="seconds between steps")
    arguments = parser.parse_args()

    told_to_stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: told_to_stop.set())

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimiser = torch.optim.SGD(model.parameters(), lr=0.002)
    checkpoint = Path(os.environ["HOTBERTH_CHECKPOINT_DIR"]) / "state.pt"
    first_step = 0
    if checkpoint.exists():
        first_step, weights = torch.load(checkpoint)
        model.load_state_dict(weights)
        report(f"resumed at step {first_step}")

    for step in range(first_step, arguments.steps):
        # Every worker must stop at the same step, whichever of them heard first.
        stop = torch.tensor(int(told_to_stop.is_set()))
        dist.all_reduce(stop)
        if stop:
            if dist.get_rank() == 0:
                torch.save((step, model.state_dict()), checkpoint.with_suffix(".new"))
                checkpoint.with_suffix(".new").replace(checkpoint)
            report(f"saved at step {step}")
            break
        torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
        inputs = torch.randn(32, 8)
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if step == arguments.steps - 1:
            report(f"final loss {loss.item()}")
        elif step % 20 == 0:
            report(f"step {step}")
        time.sleep(arguments.pause)
    dist.destroy_process_group()


def report(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


if __name__ == "__main__":
    main()
