"""Starting ranks on this machine, joining those that `srun` started, and ending a rank."""

import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from ucl_dist.errors import RunError, UserError
from ucl_dist.reporting.console import printable, show_messages

SUPERVISED = "UCL_DIST_SUPERVISED"


def open_store() -> Any:
    """PyTorch's rendezvous on a port that is free, for ranks that have `store_environment`."""
    from torch.distributed import TCPStore

    return TCPStore("localhost", 0, is_master=True, wait_for_workers=False)


def store_environment(host: str, port: int) -> dict[str, str]:
    return {"MASTER_ADDR": host, "MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True"}


def spawn(count: int, arguments: Sequence[str]) -> int:
    """Run `ucl-dist ARGUMENTS` as `count` ranks. The first to fail ends the rest, and gives the status."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("--procs starts its own processes. Under torchrun, accelerate launch or srun, leave it out.")
    from ucl_dist.data.build import cores

    store = open_store()
    shared = {"OMP_NUM_THREADS": str(max(1, cores() // count)), **os.environ, SUPERVISED: "1"}
    shared.update(store_environment("localhost", store.port), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    if sys.platform == "linux":
        shared.setdefault("GLOO_SOCKET_IFNAME", "lo")
    ranks = [
        subprocess.Popen(
            [sys.executable, "-P", "-m", "ucl_dist", *arguments],
            env={
                **shared,
                "RANK": str(rank),
                "LOCAL_RANK": str(rank),
                "PYTHONPATH": os.pathsep.join(sys.path),
            },
            stdin=subprocess.PIPE,
            start_new_session=True,  # so that Ctrl-C reaches a rank once, from here
        )
        for rank in range(count)
    ]

    def forward(number: int, _: object) -> None:
        for rank in ranks:
            rank.send_signal(number)

    earlier = {number: signal.signal(number, forward) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)}
    try:
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            time.sleep(0.05)
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
        for number, handler in earlier.items():
            signal.signal(number, handler)
    status = min((code for code in codes if code), default=0)
    if status < 0:
        raise RunError(
            f"Rank {codes.index(status)} was killed by {signal.Signals(-status).name}. Repeat the command to resume."
        )
    return status


def _end_with_supervisor() -> None:
    """The supervisor holds the other end of standard input, however it dies."""
    os.read(0, 1)
    os._exit(1)


def adopt_srun() -> None:
    """Accelerate reads no Slurm variable, and each task of a bare `srun` would train alone."""
    environment = os.environ
    if "RANK" in environment or int(environment.get("SLURM_STEP_NUM_TASKS", 1)) == 1:
        return
    listing = ["scontrol", "show", "hostnames", environment["SLURM_STEP_NODELIST"]]
    host = subprocess.run(listing, capture_output=True, text=True, check=True).stdout.split()[0]
    # Below the ephemeral range, and different for neighbouring jobs and steps.
    port = 10000 + (16 * int(environment["SLURM_JOB_ID"]) + int(environment["SLURM_STEP_ID"])) % 20000
    environment.setdefault("MASTER_ADDR", host)
    environment.setdefault("MASTER_PORT", str(port))
    environment.update(slurm_ranks())


def slurm_ranks() -> dict[str, str]:
    tasks, nodes = int(os.environ["SLURM_STEP_NUM_TASKS"]), int(os.environ["SLURM_STEP_NUM_NODES"])
    return {
        "RANK": os.environ["SLURM_PROCID"],
        "LOCAL_RANK": os.environ["SLURM_LOCALID"],
        "WORLD_SIZE": str(tasks),
        "LOCAL_WORLD_SIZE": str(-(-tasks // nodes)),
    }


def as_rank(work: Callable[[], int | None]) -> int:
    """Run `work`, and turn its end into an exit status. With other ranks about, a failure exits at once."""
    rank, alone = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)) == 1
    show_messages(rank == 0)
    if os.environ.pop(SUPERVISED, None):
        threading.Thread(target=_end_with_supervisor, daemon=True).start()
    try:
        status = work() or 0
        if ranks := sys.modules.get("ucl_dist.engine.ranks"):
            ranks.leave()
        return status
    except KeyboardInterrupt:
        message, status = "Interrupted.", 128 + signal.SIGINT
    except RunError as error:
        message, status = str(error), error.status
    except Exception:
        if alone:
            raise
        print(f"Rank {rank} failed:\n{traceback.format_exc()}", file=sys.stderr, flush=True)
        os._exit(1)
    if rank > 0:
        time.sleep(3)  # if all ranks have this message, the main one gives it, and its exit ends this one
    print(printable(message), file=sys.stderr, flush=True)
    if not alone:
        sys.stdout.flush()
        os._exit(status)  # a clean exit would wait for ranks that are stuck in a collective
    return status
