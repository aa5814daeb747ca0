"""The benchmark's one file: the machine, the versions, the figures, the targets and the errors."""

import importlib.metadata
import json
import platform
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks.targets import targets
from benchmarks.timing import CPU_TIME, GPU, TOY
from ucl_dist.runtime.limits import cores
from ucl_dist.workflows.provenance import commit, versions

LIBRARIES = ("triton", "timm", "lightly", "kornia", "scikit-learn")  # besides those that a run records


class Record:
    """It is written after every change, so that an interrupted benchmark keeps what it has."""

    def __init__(self, path: Path | None, has_real_images: bool) -> None:
        self._path = path
        self.setting = {**_machine(), "images": "real" if has_real_images else "generated"}
        self.setting.update(toy=TOY, cpu_time=CPU_TIME)
        self.measurements: dict[str, Any] = {}
        self.errors: dict[str, str] = {}
        self.not_run: list[str] = []

    def add(self, name: str, value: Any) -> None:
        *sections, key = name.split(".")
        place = self.measurements
        for section in sections:
            place = place.setdefault(section, {})
        place[key] = value

    def write(self) -> None:
        outcome = {"errors": self.errors, "not_run": self.not_run, "measurements": self.measurements}
        if self._path:
            self._path.write_text(
                json.dumps({**self.setting, **outcome, "targets": targets(self.measurements)}, indent=1)
            )


def _machine() -> dict[str, Any]:
    installed = versions()
    for name in LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            installed[name] = importlib.metadata.version(name)
    query = ["nvidia-smi", "--query-gpu=name,memory.total,compute_cap,driver_version", "--format=csv"]
    listed = subprocess.run(query, capture_output=True, text=True).stdout if shutil.which(query[0]) else ""
    return {
        "device": torch.cuda.get_device_name() if GPU else f"{platform.machine()} CPU",
        "nvidia_smi": listed.splitlines(),
        "cores": cores(),
        "host_gib": round(psutil.virtual_memory().total / 2**30),
        "system": platform.platform(),
        "commit": commit(),
        "torch": torch.__version__,
        "versions": {**installed, "cuda": torch.version.cuda},
    }
