"""Building runtime.cpp, and loading it ahead of PyTorch's own CUDA libraries."""

import ctypes
import hashlib
import os
import runpy
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

SOURCE = Path(__file__).with_name("runtime.cpp")
BUILT = SOURCE.with_name("__pycache__")


def build() -> Path:
    """The library, which is compiled once for each version of the source and of CUDA."""
    torch = find_spec("torch")
    assert torch and torch.origin
    packages = Path(torch.origin).parents[1]
    cuda = runpy.run_path(str(packages / "torch" / "version.py"))["cuda"]
    if not cuda or not shutil.which("g++"):
        raise SystemExit("The simulated GPU needs g++, and a CUDA build of PyTorch from pip.")
    major, minor = map(int, cuda.split("."))
    library = BUILT / f"cuda{cuda}-{hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:8]}.so"
    if not library.exists():
        # NVIDIA's wheel has the runtime's types, and Triton's has the headers that they include.
        types = next(packages.glob("nvidia/*/include/driver_types.h")).parent
        flags = [f"-I{types}", f"-I{packages / 'triton/backends/nvidia/include'}"]
        flags += [f"-DCUDA_OF_TORCH={1000 * major + 10 * minor}", "-shared", "-fPIC", "-w", "-Wl,-soname,libcuda.so.1"]
        BUILT.mkdir(exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        subprocess.run(["g++", *flags, SOURCE, "-o", partial], check=True)
        partial.replace(library)
    return library


def load() -> None:
    """Call this before PyTorch is imported, so that these symbols are found first."""
    ctypes.CDLL(str(build()), ctypes.RTLD_GLOBAL)
