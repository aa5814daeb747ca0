"""Work in a process of its own, whose crash or memory touches no other measurement."""

import atexit
import importlib.util
import io
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import TypeVar
from unittest.mock import patch

from benchmarks.timing import GPU, TOY, clock
from ucl_dist.runtime.console import show_messages

T = TypeVar("T")

TOOLS = Path(__file__).parent.parent
MOST_MINUTES = 20  # a command that takes longer has hung, and is killed
# At the toy size imports would be nearly all of the time. So each part is forked from a process that has done them,
# and runs its commands itself.
LIBRARIES = ["ucl_dist.api", "ucl_dist.reporting.html", "timm", "lightly.loss", "sklearn.linear_model"]
if not GPU and importlib.util.find_spec("ffcv"):  # its import starts CUDA, which a forked process then cannot use
    LIBRARIES.append("ucl_dist.data.shards.beton")


def apart(function: Callable[[], T]) -> T:
    context = multiprocessing.get_context("forkserver" if TOY else "spawn")
    context.set_forkserver_preload(LIBRARIES)
    with ProcessPoolExecutor(1, context, _begin) as pool:
        return pool.submit(_with_plain_errors, function).result()


def _with_plain_errors(function: Callable[[], T]) -> T:
    """Not every error can be rebuilt in the parent. Its traceback arrives there in any case."""
    try:
        return function()
    except Exception as error:
        raise RuntimeError(str(error)) from error


def _begin() -> None:
    multiprocessing.set_start_method("fork", force=True)  # as in a process that a user starts
    atexit.register(os._exit, 0)  # on one core, Numba's threads hang at the exit of a process that has forked
    show_messages(False)


def command_seconds(module: str, *words: object, status: int = 0, until: Path | None = None) -> float:
    """Of `python -m MODULE WORDS`, to its end or until it has written something to the file `until`."""
    line = [module, *map(str, words)]
    start = clock()
    end, ended_with, output = _in_this_process(line) if TOY else _in_a_new_process(line, until)
    if ended_with != status or (until and not _is_written(until)):
        raise RuntimeError(f"`python -m {' '.join(line)}` ended with status {ended_with}:\n{output}")
    return end - start


def _in_a_new_process(line: list[str], until: Path | None) -> tuple[float, int, str]:
    """When it was done, its status and its output."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(TOOLS)]))
    with tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, "-m", *line]
        process = subprocess.Popen(command, stdout=output, stderr=output, env={**os.environ, "PYTHONPATH": path})
        deadline = time.monotonic() + 60 * MOST_MINUTES
        end = None
        while process.poll() is None:
            if end is None and until and _is_written(until):
                end = clock()
            if time.monotonic() > deadline:
                process.kill()
            time.sleep(0.01)
        output.seek(0)
        return end or clock(), process.returncode, output.read()


def _in_this_process(line: list[str]) -> tuple[float, int, str]:
    status = 0
    with patch.object(sys, "argv", line), redirect_stdout(io.StringIO()) as output, redirect_stderr(output):
        try:
            runpy.run_module(line[0], run_name="__main__")
        except SystemExit as stop:
            status = int(stop.code or 0)
    return clock(), status, output.getvalue()


def _is_written(file: Path) -> bool:
    return file.exists() and file.stat().st_size > 0
