import errno
import fcntl
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.locks import is_locked, locked

LOCK = Path(".lock")


def test_it_is_the_kind_of_lock_that_cluster_filesystems_carry_between_nodes():
    script = "import fcntl; fcntl.lockf(open('.lock', 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    with locked(LOCK):
        assert is_locked(LOCK)  # which opens and closes the file, and must not let the lock go
        assert (
            "BlockingIOError" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
        )
        with pytest.raises(UserError, match="taken"), locked(LOCK, refusal="taken"):
            pass
    assert is_locked(LOCK) is False
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_filesystem_without_locks_is_named_and_its_runs_are_not_called_running(tiny, messages):
    with patch.object(fcntl, "fcntl", side_effect=OSError(errno.ENOSYS, "Function not implemented")):
        run = tiny.train("train.stop_after=1")
        assert run.state == "unknown"
        assert tiny.train().state == "finished"
    assert f"has no locks, so nothing stops a job on another node from writing to {run.path}" in messages.text


@pytest.mark.parametrize(("options", "local"), [("rw,localflock", True), ("rw,local_lock=none,flock", False)])
def test_locks_that_stay_on_their_node_say_so(messages, options, local):
    mounts = [SimpleNamespace(mountpoint="/", opts="nolock"), SimpleNamespace(mountpoint=str(Path.cwd()), opts=options)]
    with patch("psutil.disk_partitions", return_value=mounts):
        with locked(LOCK):
            assert ("do not cross nodes" in messages.text) == local
        assert is_locked(LOCK) is (None if local else False)
