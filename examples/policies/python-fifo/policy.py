"""The bundled `fifo` again, to show that the interface is not for Rust alone. Their decisions are the same."""

from hotberth.jobs import Policy, Queue, Round, export


class Fifo(Policy):
    """First come, first served."""

    name = "python-fifo"

    def __init__(self) -> None:
        self.queue = Queue(key=lambda job: job.submitted)

    def decide(self, round: Round) -> None:
        self.queue.start_strictly(round, "first in line")


export(Fifo)
