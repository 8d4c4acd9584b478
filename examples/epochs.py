"""Training that saves itself after each epoch and says so, so that it is preempted just then.

hotberth submit --interrupt checkpoint --attr model=example -- python epochs.py

It needs no signal handler: under `pickyman` the signal comes right after a report.
"""

import argparse
import os
import time
from pathlib import Path

import torch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=50)
    parser.add_argument("--pause", type=float, default=0.02, help="seconds between steps")
    arguments = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    inputs = torch.randn(640, 8, device=device)
    targets = inputs.sum(1, keepdim=True)
    model = torch.nn.Linear(8, 1).to(device)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.5)

    checkpoint = Path(os.environ["HOTBERTH_CHECKPOINT_DIR"]) / "state.pt"
    done = 0
    if checkpoint.exists():
        done, weights, momentum = torch.load(checkpoint)
        model.load_state_dict(weights)
        optimiser.load_state_dict(momentum)
        print(f"resumed after epoch {done}", flush=True)
    report(done, arguments.epochs)

    while done < arguments.epochs:
        for batch, wanted in zip(inputs.split(32), targets.split(32), strict=True):
            optimiser.zero_grad()
            (model(batch) - wanted).square().mean().backward()
            optimiser.step()
            time.sleep(arguments.pause)
        done += 1
        torch.save((done, model.state_dict(), optimiser.state_dict()), checkpoint.with_suffix(".new"))
        checkpoint.with_suffix(".new").replace(checkpoint)
        report(done, arguments.epochs)
    print(f"final loss {(model(inputs) - targets).square().mean().item()}")


def report(done: int, total: int) -> None:
    Path(os.environ["HOTBERTH_PROGRESS"]).write_text(f"{done}/{total}\n")


if __name__ == "__main__":
    main()
