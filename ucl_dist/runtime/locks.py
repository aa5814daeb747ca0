"""One writer for a folder, on all the nodes that share it."""

import errno
import fcntl
import logging
import os
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from ucl_dist.runtime.console import watchdog
from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.storage import writing

log = logging.getLogger(__name__)

# A POSIX lock on a whole file. Those cross nodes on NFS, GPFS and Lustre, which `flock` does not on GPFS.
# It is taken for the open file, so that a process's threads exclude each other too.
WHOLE_FILE = struct.pack("hhqqi", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
SHARED = struct.pack("hhqqi", fcntl.F_RDLCK, os.SEEK_SET, 0, 0, 0)
UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)
# Mount options of Lustre and NFS under which a lock succeeds, and no other node learns of it.
NODE_LOCAL = {"localflock", "nolock", "local_lock=all", "local_lock=posix"}


@contextmanager
def locked(path: Path, refusal: str | None = None) -> Iterator[None]:
    """Hold a lock that dies with its process. If another has it, wait or, given a `refusal`, raise that."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("ab")
    with file:
        with writing(path):
            weakness = _take(file.fileno(), path, refusal)
        if weakness:
            log.warning("%s, so nothing stops a job on another node from writing to %s too.", weakness, path.parent)
        yield


@contextmanager
def sharing(path: Path) -> Iterator[None]:
    """Be one of any number of holders, so that `is_locked` is true. Where that cannot be done, go on without."""
    with ExitStack() as stack:
        with suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o666)
            stack.callback(os.close, descriptor)
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, SHARED)
        yield


def _take(descriptor: int, path: Path, refusal: str | None) -> str | None:
    """Returns why the lock does not hold across nodes, if it does not."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, WHOLE_FILE)
    except (BlockingIOError, PermissionError):
        if refusal:
            raise UserError(refusal) from None
        log.info("Waiting for the process that is working in %s.", path.parent)
        with watchdog(lambda: f"waiting for the process that is working in {path.parent}."):
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLKW, WHOLE_FILE)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        return "This filesystem has no locks"
    option = _node_local_option(path)
    return option and f"This filesystem is mounted with {option}, and its locks do not cross nodes"


def is_locked(path: Path) -> bool | None:
    """Return whether a process holds the lock, or None where that cannot be known."""
    try:
        with path.open("rb") as file:
            answer = fcntl.fcntl(file, fcntl.F_OFD_GETLK, WHOLE_FILE)
    except FileNotFoundError:
        return False
    except OSError:
        return None
    if struct.unpack_from("h", answer)[0] != fcntl.F_UNLCK:
        return True
    return None if _node_local_option(path) else False


def _node_local_option(path: Path) -> str | None:
    real = path.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    # Of two mounts in one place, the later is on top.
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return min(NODE_LOCAL.intersection(innermost.opts.split(",")), default=None) if innermost else None
