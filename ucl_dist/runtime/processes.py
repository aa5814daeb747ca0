"""Starting ranks and other processes on this machine, and ending one."""

import math
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import IO, Any, Self

from ucl_dist.runtime.console import printable, show_messages
from ucl_dist.runtime.errors import RunError, UserError
from ucl_dist.runtime.limits import cores

SUPERVISED = "UCL_DIST_SUPERVISED"
GRACE_SECONDS = 60  # for ranks to finish a step and save, once they have been told to stop
POLL_SECONDS = 0.05


def stopping_signals() -> list[signal.Signals]:
    """Return the signals on which a run saves and ends. Under nohup, a hang-up is none."""
    hangs_up = signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGINT, signal.SIGUSR2, signal.SIGTERM, *([signal.SIGHUP] if hangs_up else [])]


def open_store() -> Any:
    """Open PyTorch's rendezvous on a port that is free, for ranks that have `store_environment`."""
    from torch.distributed import TCPStore

    return TCPStore("localhost", 0, is_master=True, wait_for_workers=False)


def store_environment(host: str, port: int) -> dict[str, str]:
    return {"MASTER_ADDR": host, "MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True"}


class Children:
    """Python processes that get this one's signals, and never outlive it. The signals are noted in `received`."""

    def __init__(self, received: list[int] | None = None) -> None:
        self.received = [] if received is None else received
        self._running: list[subprocess.Popen[bytes]] = []
        self._deadline = math.inf

    def __enter__(self) -> Self:
        self._earlier = {number: signal.signal(number, self._forward) for number in stopping_signals()}
        return self

    def __exit__(self, *_: object) -> None:
        self._kill()
        self.ended()
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def start(
        self, module: Sequence[str], variables: Mapping[str, str], output: IO[bytes] | int | None = None
    ) -> subprocess.Popen[bytes]:
        """Run `python -m MODULE`, which must do its work in `as_rank`. Both of its streams go to `output`."""
        process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", *module],
            env={**os.environ, **variables, SUPERVISED: "1", "PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=None if output is None else subprocess.STDOUT,
            start_new_session=True,  # so that Ctrl-C reaches it once, from here
        )
        self._running.append(process)
        if self.received:  # while it was being started
            process.send_signal(self.received[-1])
        return process

    @property
    def overdue(self) -> bool:
        """Return whether they were told to stop, and have had their time to."""
        return time.monotonic() > self._deadline

    def ended(self) -> list[subprocess.Popen[bytes]]:
        """Return the processes that have ended since the last call.

        A frozen one never acts on a signal, so it is killed in time.
        """
        if self.overdue:
            self._kill()
        ended = [process for process in self._running if process.poll() is not None]
        self._running = [process for process in self._running if process not in ended]
        for process in ended:
            assert process.stdin
            process.stdin.close()
        return ended

    def _forward(self, number: int, _: object) -> None:
        insisting = number == signal.SIGINT and number in self.received
        self._deadline = min(self._deadline, time.monotonic() + (1 if insisting else GRACE_SECONDS))
        self.received.append(number)
        for process in self._running:
            process.send_signal(number)

    def _kill(self) -> None:
        for process in self._running:
            process.kill()
            process.wait()


def ending(status: int) -> str:
    """Return how a process ended, as the rest of a sentence about it."""
    return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"


def spawn(count: int, arguments: Sequence[str], received: list[int] | None = None) -> int:
    """Run `ucl-dist ARGUMENTS` as `count` ranks. The first to fail ends the rest, and gives the status.

    Signals are passed on, and noted in `received`.
    PyTorch's `elastic_launch` would answer a signal by ending the ranks, and report each failure with a traceback.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("--procs starts its own processes. Under torchrun, accelerate launch or srun, leave it out.")
    store = open_store()
    shared = {"OMP_NUM_THREADS": str(max(1, cores() // count)), **os.environ}
    if sys.platform == "linux":
        shared.setdefault("GLOO_SOCKET_IFNAME", "lo")
    shared.update(store_environment("localhost", store.port), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    with Children(received) as children:
        places = [{**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]
        ranks = [children.start(["ucl_dist", *arguments], variables) for variables in places]
        while True:
            codes = [rank.poll() for rank in ranks]
            if None not in codes or any(codes):
                break
            if children.overdue:
                stuck = RunError("The ranks did not stop, and were killed. Repeat the command to resume.")
                stuck.status = 128 + children.received[0]
                raise stuck
            time.sleep(POLL_SECONDS)
    status = min((code for code in codes if code), default=0)
    if status < 0:
        raise RunError(f"Rank {codes.index(status)} {ending(status)}. Repeat the command to resume.")
    return status


def _end_with_supervisor() -> None:
    """The supervisor holds the other end of standard input, however it dies."""
    os.read(0, 1)
    os._exit(1)


def as_rank(work: Callable[[], int | None]) -> int:
    """Run `work`, and turn its end into an exit status. With other ranks about, a failure exits at once."""
    rank = int(os.environ.get("RANK", 0))
    alone = int(os.environ.get("WORLD_SIZE", 1)) == 1
    show_messages(rank == 0)
    if os.environ.pop(SUPERVISED, None):
        threading.Thread(target=_end_with_supervisor, daemon=True).start()
    try:
        status = work() or 0
        ranks = sys.modules.get("ucl_dist.engine.ranks")
        if ranks:
            ranks.leave()
        return status if rank == 0 else 0  # or a launcher would end the main rank before it has had its say
    except KeyboardInterrupt:
        message = "Interrupted."
        status = 128 + signal.SIGINT
    except RunError as error:
        message = str(error)
        status = error.status
    except Exception:
        if alone:
            raise
        print(f"Rank {rank} failed:\n{traceback.format_exc()}", file=sys.stderr, flush=True)
        os._exit(1)
    if rank > 0:
        time.sleep(3)  # if all ranks have this message, the main one gives it, and its exit ends this one
    with suppress(OSError):  # the terminal may have hung up
        print(printable(message), file=sys.stderr, flush=True)
        sys.stdout.flush()
    if not alone:
        os._exit(status)  # a clean exit would wait for ranks that are stuck in a collective
    return status
