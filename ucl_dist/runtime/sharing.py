"""Runs that are side by side on one machine: what each is given, and how it learns of that."""

import os
from collections import Counter
from collections.abc import Sequence

RUNS_ON_HOST = "UCL_DIST_RUNS_ON_HOST"
RUNS_ON_GPU = "UCL_DIST_RUNS_ON_GPU"


def runs_on_host() -> int:
    """Return how many runs share this one's machine, itself included."""
    return int(os.environ.get(RUNS_ON_HOST, 1))


def runs_on_gpu() -> int:
    """Return how many runs share this one's GPU, itself included."""
    return int(os.environ.get(RUNS_ON_GPU, 1))


def shares(runs: int, gpus: int = 1, ranks: int = 1) -> list[dict[str, str]]:
    """The environment variables of each of `runs` places. They take the `gpus` in turn, one for each of their `ranks`.

    A run keeps the threads that it would have alone, because their number decides how a CPU rounds its sums.
    Idle threads sleep, where they would usually spin, and so leave their cores to the other runs.
    """
    taken = [sorted({(place * ranks + rank) % max(1, gpus) for rank in range(ranks)}) for place in range(runs)]
    users = Counter(gpu for own in taken for gpu in own)
    common = {RUNS_ON_HOST: str(runs), "OMP_WAIT_POLICY": "PASSIVE"}
    return [
        {**common, RUNS_ON_GPU: str(max(users[gpu] for gpu in own)), **(_showing(own) if gpus > 1 else {})}
        for own in taken
    ]


def _showing(gpus: Sequence[int]) -> dict[str, str]:
    """Return the variable that shows a process only these of the GPUs that this one sees."""
    variable = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"
    names = os.environ[variable].split(",") if variable in os.environ else range(max(gpus) + 1)
    return {variable: ",".join(str(names[gpu]) for gpu in gpus)}
