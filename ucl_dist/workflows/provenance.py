"""What a run was started with, for its record."""

import importlib.metadata
import os
import platform
import shutil
import subprocess
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import ucl_dist
from ucl_dist.experiments.record import Start
from ucl_dist.runtime.sharing import runs_on_gpu

PACKAGE = Path(ucl_dist.__file__).parent
SNAPSHOT_COMMIT = PACKAGE / "COMMIT"  # written into the copy that a Slurm job runs


def commit() -> str | None:
    """Return the commit of the package's own checkout, marked if the source differs from it."""
    if SNAPSHOT_COMMIT.is_file():
        return SNAPSHOT_COMMIT.read_text() or None
    if not (PACKAGE.parent / ".git").exists() or not shutil.which("git"):
        return None
    command = ["git", "-C", str(PACKAGE), "describe", "--always", "--abbrev=12", "--dirty"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None


def versions() -> dict[str, str]:
    found = {"ucl-dist": ucl_dist.__version__, "python": platform.python_version()}
    for name in ("torch", "torchvision", "accelerate", "numpy", "pillow", "ffcv"):
        with suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def provenance(device: str, processes: int, loader: str, dataset: str) -> Start:
    return {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "device": device,
        "processes": processes,
        "runs_on_gpu": runs_on_gpu(),
        "loader": loader,
        "dataset": dataset,  # its folder's name
        "slurm_job": os.environ.get("SLURM_JOB_ID"),
        "commit": commit(),
        "versions": versions(),
    }
