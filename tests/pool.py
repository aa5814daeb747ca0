"""Real gloo processes that stay up, since starting one costs more than most tests."""

import os
import traceback
from multiprocessing import get_context

from ucl_dist.runtime.processes import open_store, store_environment


def _serve(connection, environment):
    os.environ.update(environment)
    import torch

    from ucl_dist.runtime.console import show_messages

    torch.set_num_threads(1)
    show_messages(False)
    while job := connection.recv():
        try:
            connection.send((True, job[0](*job[1])))
        except Exception:
            connection.send((False, traceback.format_exc()))


class Pool:
    def __init__(self, size, **variables):
        context, self._store, self.broken = get_context("spawn"), open_store(), False
        shared = {**store_environment("localhost", self._store.port), "OMP_NUM_THREADS": "1"}
        shared.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
        shared.update(variables)
        self._ends, self._processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            environment = {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)}
            self._processes.append(context.Process(target=_serve, args=(theirs, environment), daemon=True))
            self._processes[-1].start()
            theirs.close()
            self._ends.append(ours)

    def run(self, function, *arguments):
        """Each rank's result. Return arrays, not tensors."""
        for end in self._ends:
            end.send((function, arguments))
        results = []
        for end in self._ends:
            succeeded, value = end.recv() if end.poll(240) else (False, "a rank hangs")
            if not succeeded:
                self.close()
                raise AssertionError(value)
            results.append(value)
        return results

    def close(self):
        self.broken = True
        for process in self._processes:
            process.kill()
            process.join()
