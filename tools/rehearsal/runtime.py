"""Building the stand-ins for CUDA's libraries, loading them ahead of the real ones, and reading their tally."""

import ctypes
import hashlib
import os
import runpy
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
SOURCES = [HERE / "runtime.cpp", HERE / "launches.cpp"]


class Calls(NamedTuple):
    """The calls of one function, or the launches of one kernel."""

    kind: str  # launch, copy, wait or pinned; or captured, for any of them during a capture
    name: str
    times: int
    bytes: int


def build() -> Path:
    """The library, which is compiled once for each version of the source and of CUDA."""
    torch = find_spec("torch")
    assert torch and torch.origin
    packages = Path(torch.origin).parents[1]
    cuda = runpy.run_path(str(packages / "torch" / "version.py"))["cuda"]
    if not cuda or not shutil.which("g++"):
        raise SystemExit("The simulated GPU and the null device need g++, and a CUDA build of PyTorch from pip.")
    major, minor = map(int, cuda.split("."))
    version = hashlib.sha256(b"".join(map(Path.read_bytes, [*SOURCES, HERE / "runtime.h"]))).hexdigest()[:8]
    library = HERE / "__pycache__" / f"cuda{cuda}-{version}" / "libcuda.so.1"  # the name that Triton links to
    if not library.exists():
        # NVIDIA's wheel has the runtime's types, and Triton's has the headers that they include.
        types = next(packages.glob("nvidia/*/include/driver_types.h")).parent
        flags = [f"-I{types}", f"-I{packages / 'triton/backends/nvidia/include'}", "-std=c++17", "-O2", "-w"]
        flags += [f"-DCUDA_OF_TORCH={1000 * major + 10 * minor}", "-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
        library.parent.mkdir(parents=True, exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        subprocess.run(["g++", *flags, *SOURCES, "-o", partial], check=True)
        partial.replace(library)
    return library


@cache
def load() -> ctypes.CDLL:
    """Call this before PyTorch is imported, so that these symbols are found first."""
    path = build()
    os.environ["TRITON_LIBCUDA_PATH"] = str(path.parent)
    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    library.stop_tally.restype = ctypes.c_char_p
    return library


def belongs_to_a_graph(address: int) -> bool:
    return bool(load().belongs_to_a_graph(ctypes.c_void_p(address)))


@contextmanager
def tally() -> Iterator[list[Calls]]:
    """What the device is asked to do within the block. The list is filled at its end."""
    calls = list[Calls]()
    load().start_tally()
    yield calls
    rows = (line.split("\t") for line in load().stop_tally().decode().splitlines())
    calls += [Calls(kind, name, int(times), int(size)) for kind, name, times, size in rows]
