"""A HyperQueue server and worker. Submits each line that it reads as a job, and answers with a line."""

import sys
from pathlib import Path

from hyperqueue import Job
from hyperqueue.cluster import LocalCluster, WorkerConfig


def main(directory: Path, slots: int) -> None:
    with LocalCluster(directory, WorkerConfig(cores=slots)) as cluster:
        client = cluster.client()
        for script in sys.stdin:
            job = Job()
            job.program(["sh", "-c", script], stdout=None, stderr=None)
            client.submit(job)
            print(flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
