"""How the tasks that `srun` started become ranks, and find each other."""

import json
import math
import os
import platform
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil

from ucl_dist.runtime.console import watchdog
from ucl_dist.runtime.errors import RunError, listing
from ucl_dist.runtime.processes import open_store, store_environment
from ucl_dist.runtime.storage import write_text

T = TypeVar("T")

START_SECONDS = 600  # for all tasks to come up
_store: Any = None  # rank 0's serves the others for as long as it is referred to


def adopt_srun() -> bool:
    """Return whether this is one of several tasks. Accelerate reads no Slurm variable, so each would train alone."""
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    if "RANK" in os.environ or tasks == 1:
        return False
    if _typed_into_a_shell():
        note = f"This shell is one of srun's {tasks} tasks, and the others do not run what is typed here."
        print(f"{note} For several ranks, use --procs or another srun.", file=sys.stderr)
        return False
    os.environ.update(slurm_ranks())
    if "MASTER_ADDR" in os.environ:
        # Below the ephemeral range, and different for neighbouring jobs and steps.
        port = 10000 + (16 * int(os.environ["SLURM_JOB_ID"]) + int(os.environ["SLURM_STEP_ID"])) % 20000
        os.environ.setdefault("MASTER_PORT", str(port))
    return True


def _typed_into_a_shell() -> bool:
    """Tell whether this runs in a shell, as under `srun -n4 --pty bash`.

    The tasks of an `srun` from that shell inherit its variables, and no terminal.
    """
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    process = psutil.Process()
    parent = process.parent()
    return process.terminal() is not None and parent is not None and parent.name() != "slurmstepd"


def slurm_ranks() -> dict[str, str]:
    tasks = int(os.environ["SLURM_STEP_NUM_TASKS"])
    nodes = int(os.environ["SLURM_STEP_NUM_NODES"])
    return {
        "RANK": os.environ["SLURM_PROCID"],
        "LOCAL_RANK": os.environ["SLURM_LOCALID"],
        "WORLD_SIZE": str(tasks),
        "LOCAL_WORLD_SIZE": str(math.ceil(tasks / nodes)),
    }


def meet(folder: Path) -> None:
    """Rank 0 takes a free port, and leaves its addresses in a shared `folder` until all have come.

    Slurm's node list will not do: rank 0 need not be on its first node, and a node's name need not resolve.
    """
    global _store
    rank = int(os.environ["RANK"])
    size = int(os.environ["WORLD_SIZE"])
    if size == 1:
        return
    step = "-".join(os.environ.get(f"SLURM_{name}", "0") for name in ("JOB_ID", "STEP_ID", "RESTART_COUNT"))
    card = folder / f"{step}.address"
    if rank == 0:
        _store = open_store()
        write_text(card, json.dumps({"hosts": _own_addresses(), "port": _store.port}))

        def absent() -> list[int]:
            return [other for other in range(1, size) if not _store.check([f"{card.name} {other}"])]

        _wait(lambda: not absent(), lambda: f"rank 0 waits for the ranks {listing(absent())} to start and reach it.")
        card.unlink()
        host = "localhost"
        port = _store.port
    else:
        from torch.distributed import TCPStore

        host, port = _wait(lambda: _reachable(card), lambda: f"rank {rank} {_obstacle(card)}.")
        TCPStore(host, port).add(f"{card.name} {rank}", 1)
    os.environ.update(store_environment(host, port))


def _wait(attempt: Callable[[], T | None], describe: Callable[[], str]) -> T:
    deadline = time.monotonic() + START_SECONDS
    with watchdog(describe):
        while not (result := attempt()):
            if time.monotonic() > deadline:
                raise RunError(f"Gave up after {START_SECONDS} s: {describe()}")
            time.sleep(0.2)
    return result


def _own_addresses() -> list[str]:
    """The most likely to work come first."""
    interfaces = psutil.net_if_addrs().values()
    numbers = [one.address for addresses in interfaces for one in addresses if one.family == socket.AF_INET]
    return [platform.node(), *sorted(numbers, key=lambda address: address.startswith("127."))]


def _reachable(card: Path) -> tuple[str, int] | None:
    with suppress(OSError):
        if card.name in os.listdir(card.parent):  # noqa: PTH208 (a listing gets past NFS's cache of absent files)
            address = json.loads(card.read_text())
            for host in address["hosts"]:
                with suppress(OSError), socket.create_connection((host, address["port"]), timeout=5):
                    return host, address["port"]
    return None


def _obstacle(card: Path) -> str:
    if card.exists():
        return f"cannot reach rank 0 at any address in {card.absolute()}"
    return f"waits for rank 0, which has not started or does not share {card.parent.absolute()} with this node"
