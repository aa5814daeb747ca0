"""Checkpoints and encoders as safetensors files, which hold data and never code."""

import hashlib
import json
import logging
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ucl_dist.runtime.errors import RunError, UserError
from ucl_dist.runtime.storage import check_format, file_digest, replacing, writing

log = logging.getLogger(__name__)

FORMAT = 6  # 4 added an encoder's description, 5 its map and the verdicts of updates, and 6 `keep_panoramas`
STATE = "state.json"  # as a tensor of bytes, since a long stream's scores outgrow a header
KEPT = 2
# A serial number, the step, a checksum of the file and, at a task's end, the number of tasks that are done.
NAME = re.compile(r"(\d+)-step(\d+)-([0-9a-f]{12})(?:-tasks(\d+))?\.safetensors")

Stored = tuple[dict[str, Tensor], dict[str, Any]]


def _on_host(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    copies = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }
    broken = [name for name, tensor in copies.items() if not tensor.isfinite().all()]
    if broken:
        raise RunError(f"{broken[0]} is not finite, so nothing was saved. Lower optimizer.lr.")
    return copies


def _serialised(tensors: dict[str, Tensor], header: dict[str, Any]) -> bytes:
    return safetensors.torch.save(tensors, {"ucl_dist": json.dumps({**header, "format": FORMAT})})


def checksum(tensors: dict[str, Tensor], description: dict[str, Any] | None = None) -> str:
    """Hash tensors on the host, and the description of their encoder if they have one."""
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode() if description else b"")
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write_encoder(path: Path, tensors: dict[str, Tensor], state: dict[str, Any]) -> None:
    """The file holds the network's tensors and no others. An encoder's `state` has its `description`."""
    copies = _on_host(tensors)
    write(path, _serialised(copies, {**state, "sha256": checksum(copies, state.get("description"))}))


def write(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def header_of(path: Path) -> dict[str, Any]:
    """Return what ucl-dist wrote beside a file's tensors, unchecked. It is empty for any other file."""
    try:
        with safe_open(path, "pt") as file:
            return dict(json.loads(file.metadata()["ucl_dist"]))
    except (SafetensorError, OSError, KeyError, TypeError, ValueError):
        return {}


def read(path: Path) -> Stored:
    try:
        with safe_open(path, "pt") as file:
            state = json.loads(file.metadata()["ucl_dist"])
            check_format(path, state["format"], FORMAT)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if STATE in tensors:
            state.update(json.loads(tensors.pop(STATE).numpy().tobytes()))
        elif state["format"] >= 3 and state["sha256"] != checksum(tensors, state.get("description")):
            raise ValueError("its weights do not have their checksum")
        return tensors, state
    except (SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged, or was not written by ucl-dist: {error}.") from error


class Checkpoints:
    """A folder with the newest two, and with as many of those at the ends of tasks as a budget allows."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _listed(self) -> list[tuple[Path, re.Match[str]]]:
        """List them, the oldest first."""
        matches = [(path, NAME.fullmatch(path.name)) for path in self.folder.glob("*.safetensors")]
        return sorted(((path, match) for path, match in matches if match), key=lambda found: int(found[1][1]))

    @property
    def next_serial(self) -> int:
        return max((int(match[1]) + 1 for _, match in self._listed()), default=0)

    @property
    def task_ends(self) -> dict[int, Path]:
        """Return those at the ends of tasks, by the number of tasks that are done."""
        return {int(match[4]): path for path, match in self._listed() if match[4]}

    def save(
        self, tensors: dict[str, Tensor], state: dict[str, Any], tasks: int | None = None, serial: int = 0
    ) -> None:
        """Give `tasks` at a task's end. The file's serial number is at least `serial`."""
        text = torch.frombuffer(bytearray(json.dumps(state).encode()), dtype=torch.uint8)
        content = _serialised({**_on_host(tensors), STATE: text}, {})
        name = f"{max(serial, self.next_serial):06d}-step{state['steps']}-{hashlib.sha256(content).hexdigest()[:12]}"
        with writing(self.folder):
            for abandoned in self.folder.glob(".*.partial"):
                abandoned.unlink()
            write(self.folder / f"{name}{'' if tasks is None else f'-tasks{tasks}'}.safetensors", content)

    def prune(self, gibibytes: float) -> None:
        """Keep the newest two, and the newest task's end. The budget then goes to the first task, and to the latest."""
        listed = [path for path, _ in self._listed()]
        ends = self.task_ends
        kept = {*listed[-KEPT:], *([ends[max(ends)]] if ends else [])}
        room = gibibytes * 2**30
        for _, path in sorted(ends.items(), key=lambda end: (end[0] != 1, -end[0])):
            room -= 0 if path in kept else path.stat().st_size
            if room >= 0:
                kept.add(path)
        self._remove(set(listed) - kept)

    def forget(self, after: int) -> None:
        """Remove all but those at the ends of the first tasks."""
        kept = {path for tasks, path in self.task_ends.items() if tasks <= after}
        self._remove({path for path, _ in self._listed()} - kept)

    def _remove(self, paths: set[Path]) -> None:
        with writing(self.folder):
            for path in paths:
                path.unlink()

    def after(self, tasks: int) -> Stored:
        """Read the one at the end of that many tasks."""
        path = self.task_ends[tasks]
        if f"-{file_digest(path)[:12]}-" not in path.name:
            raise UserError(f"{path} is damaged.")
        return read(path)

    def newest_state(self) -> dict[str, Any] | None:
        """Read the newest position. Unlike `newest`, this moves no file."""
        listed = self._listed()
        return read(listed[-1][0])[1] if listed else None

    def newest(self) -> Stored | None:
        """Read the newest checkpoint that is whole. Damaged ones after it are set aside."""
        damaged: list[Path] = []
        for path, match in reversed(self._listed()):
            if not file_digest(path).startswith(match[3]):
                damaged.append(path)
                continue
            for bad in damaged:
                log.warning("%s is damaged. Going on from the checkpoint before it, at step %s.", bad, match[2])
                with writing(bad):
                    bad.rename(bad.with_suffix(".damaged"))
            return read(path)
        if damaged:
            raise UserError(f"Every checkpoint in {self.folder} is damaged. Restore one, or remove them to start over.")
        return None
