"""Files that are whole or absent, and carry a format version."""

import glob
import hashlib
import io
import json
import os
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from ucl_dist.runtime.errors import RunError, UserError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full disk or a read-only folder into a message."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror or error}.\n"
            "What was saved earlier is intact. Put that right and repeat the command."
        ) from error


def aside(path: Path) -> Path:
    """A name for `path` while it is being written, which no other writer shares."""
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")


@contextmanager
def clearing_partials(folder: Path, name: str | None = None) -> Iterator[None]:
    """After some long work, remove what killed writers left: partial files that nobody has touched meanwhile.

    With a `name`, only the partial files of that one file are removed.
    """
    started = time.time()
    yield
    for path in folder.glob(f".{glob.escape(name)}.*.partial" if name else ".*.partial"):
        with suppress(OSError):
            if path.stat().st_mtime < started:
                path.unlink()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to. Once it is written and synced, it takes the place of `path`."""
    partial = aside(path)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            _sync(partial)
            partial.replace(path)
            _sync(path.parent)
        finally:
            partial.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Pace:
    """Keeps a saving that grows with the work to a small share of it."""

    SHARE = 0.01

    def __init__(self) -> None:
        self._next = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next

    @contextmanager
    def saving(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._next = started + (time.monotonic() - started) / self.SHARE


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


@contextmanager
def opened_text(path: Path) -> Iterator[TextIO]:
    """Open a user's text file: UTF-8, or whichever Unicode its byte-order mark names."""
    try:
        with path.open("rb") as file:
            yield io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def read_text(path: Path) -> str:
    with opened_text(path) as file:
        return file.read()


def read_json(path: Path, version: int) -> dict[str, Any]:
    """Read one of our own files, in format `version` or an earlier one."""
    try:
        value: dict[str, Any] = json.loads(read_text(path))
        check_format(path, value["format"], version)
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged, or was not written by ucl-dist.") from error
    return value


def check_format(path: Path, found: object, version: int) -> None:
    if found not in range(1, version + 1):
        raise UserError(f"{path} has format {found}, and this release reads up to {version}. Upgrade ucl-dist.")


def digest(value: object) -> str:
    """Return a hash of any JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_stamp(path: str | Path) -> str:
    """Changes whenever the file does. The change time catches tools that keep the modification time."""
    status = os.stat(path)  # noqa: PTH116 (a Path for each of a million files is slow)
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
