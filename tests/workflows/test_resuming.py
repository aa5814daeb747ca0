import json
import os
import pickle
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.images import write_classes, write_image
from tests.tiny import Tiny, assert_same_run, environment, own_processes
from ucl_dist.engine import checkpoints
from ucl_dist.engine.encoding import Encoding
from ucl_dist.engine.trainer import Trainer
from ucl_dist.experiments.runs import Run
from ucl_dist.runtime.errors import RunError, UserError
from ucl_dist.runtime.locks import locked
from ucl_dist.runtime.signals import InterruptedRunError


def stored(run):
    return sorted((run.path / "checkpoints").glob("*.safetensors"))


@contextmanager
def files_limited_to(size):
    earlier = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, earlier[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, earlier)


def signalling(owner, method, call, number):
    """Patches `method` so that its `call`th call signals this process."""
    original, calls = getattr(owner, method), iter(range(1, 10**6))

    def wrapper(*arguments, **options):
        if next(calls) == call:
            signal.raise_signal(number)
        return original(*arguments, **options)

    return patch.object(owner, method, wrapper)


def test_twenty_kills_lose_only_the_work_since_a_checkpoint(tiny):
    words = ["stream.repeats=16", "memory.capacity=8"]
    script = [sys.executable, Path(__file__).with_name("killer.py"), tiny.root, tiny.folder]
    line = [*own_processes(), *script, *words, "train.checkpoint_minutes=0"]
    output = subprocess.run(line, env=environment(), capture_output=True, text=True, check=True).stdout
    kills = [json.loads(line[5:]) for line in output.splitlines() if line.startswith("KILL ")]
    assert [number for number, _, _ in kills] == [signal.SIGKILL] * 20
    saved = [steps for _, steps, _ in kills]
    assert saved == sorted(saved)
    assert saved[-1] > 0
    assert all(0 <= logged - steps <= 1 for _, steps, logged in kills)
    assert_same_run(tiny.train(*words), tiny.train(*words, name="unbroken"), exact=True)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR2, signal.SIGINT, signal.SIGHUP])
def test_a_signal_saves_at_the_end_of_the_step(tiny, number, request):
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, inherited))
    with signalling(Trainer, "step", 3, number), pytest.raises(InterruptedRunError, match="saved at step 3") as stop:
        tiny.train()
    assert stop.value.status == 128 + number
    assert Run(tiny.folder / "run").state == "stopped"
    assert_same_run(tiny.train(), tiny.train(name="unbroken"), exact=True)


def test_under_nohup_a_hang_up_stops_nothing(tiny):
    earlier = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with signalling(Trainer, "step", 3, signal.SIGHUP):
            assert tiny.train().finished
    finally:
        signal.signal(signal.SIGHUP, earlier)


def test_an_evaluation_can_be_interrupted(tiny):
    with signalling(Encoding, "embed_share", 3, signal.SIGTERM), pytest.raises(InterruptedRunError):
        tiny.train()
    position = checkpoints.read(stored(Run(tiny.folder / "run"))[-1])[1]["position"]
    assert (position["steps"], len(position["evaluations"])) == (6, 1)
    assert_same_run(tiny.train(), tiny.train(name="unbroken"), exact=True)


def signal_one_rank(tiny):
    with signalling(Trainer, "step", 3 if os.environ["RANK"] == "1" else 0, signal.SIGUSR2):
        try:
            tiny.train()
        except InterruptedRunError as stop:
            return stop.steps
    return None


@pytest.mark.xdist_group("pool")
def test_a_signal_to_one_rank_stops_all_at_one_step(tiny, pool):
    assert pool(3).run(signal_one_rank, tiny) == [3, 3, 3]
    assert len(stored(Run(tiny.folder / "run"))) == 1


@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b[:-1] + bytes([b[-1] ^ 1]), lambda b: b""])
def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(tiny, damage, messages):
    newest = stored(tiny.train("train.stop_after=9"))[-1]
    newest.write_bytes(damage(newest.read_bytes()))
    resumed = tiny.train()
    assert f"{newest} is damaged" in messages.text
    assert_same_run(resumed, tiny.train(name="unbroken"), exact=True)


def test_a_run_whose_checkpoints_are_all_damaged_does_not_start_over_silently(tiny):
    for path in stored(tiny.train("train.stop_after=9")):
        path.write_bytes(b"")
    with pytest.raises(UserError, match="Every checkpoint"):
        tiny.train()
    assert len(Run(tiny.folder / "run").metrics()) == 9


def test_a_full_disk_keeps_the_earlier_checkpoint(tiny):
    before = stored(tiny.train("train.stop_after=3"))
    with files_limited_to(before[-1].stat().st_size // 2), pytest.raises(RunError, match=r"Cannot write .*checkpoints"):
        tiny.train("train.stop_after=5")
    assert sorted(before[0].parent.iterdir()) == before
    assert_same_run(tiny.train(), tiny.train(name="unbroken"), exact=True)


def test_a_pickle_is_never_loaded(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (tmp_path / "x.safetensors").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(UserError, match="not written by ucl-dist"):
        checkpoints.read(tmp_path / "x.safetensors")
    assert not (tmp_path / "ran").exists()


def test_a_later_format_is_refused(tiny):
    run = tiny.train("train.stop_after=2")
    with patch.object(checkpoints, "FORMAT", 1), pytest.raises(UserError, match=r"format 6.*Upgrade"):
        tiny.train()
    assert len(stored(run)) == 1


def test_two_checkpoints_and_every_tasks_encoder_are_kept(tiny):
    run = tiny.train("train.checkpoint_minutes=0", "history.keep_gib=0")
    assert len(stored(run)) == 2
    names = sorted(path.stem for path in (run.path / "encoders").iterdir())
    assert names == ["task-000", "task-001", "task-002", "untrained"]


def test_a_finished_run_is_shown_and_not_repeated(tiny, capsys):
    run = tiny.train()
    before, _ = {path: path.stat().st_mtime_ns for path in run.path.rglob("*")}, capsys.readouterr()
    tiny.train()
    assert f"{run.results()['knn']['all_classes']['accuracy']:.2f}" in capsys.readouterr().out
    assert before == {path: path.stat().st_mtime_ns for path in run.path.rglob("*")}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("optimizer.lr=0.5", r"optimizer.lr: 0.01 there, 0.5 now"),
        ("lump", "strategies.lump"),
        ("train.precision=fp64", "precision"),
    ],
)
def test_another_experiment_in_the_same_folder_is_refused(tiny, change, named):
    tiny.train("train.stop_after=2")
    with pytest.raises(UserError, match=named):
        tiny.train(change)


def test_a_changed_dataset_is_refused_and_a_moved_one_is_not(tmp_path):
    Tiny(write_classes(tmp_path / "here"), tmp_path).train("train.stop_after=2")
    moved = Tiny((tmp_path / "here").rename(tmp_path / "there"), tmp_path)
    assert len(moved.train("train.stop_after=4", "data.workers=1", "train.checkpoint_minutes=1").metrics()) == 4
    write_image(moved.root / "train" / "a" / "0.png", seed=99)
    with pytest.raises(UserError, match="images or labels of task 0 were changed"):
        moved.train()


def test_the_default_folder_follows_the_identity_alone(tiny):
    first = tiny.train("train.stop_after=1", name=None)
    assert tiny.train("train.stop_after=2", "data.workers=1", name=None) == first
    assert tiny.train("train.stop_after=1", "views.hue=0.05", name=None) != first
    assert first.path.parent == Path.cwd() / "runs"


def test_a_second_live_run_is_refused(tiny):
    run = tiny.train("train.stop_after=2")
    with locked(run.lock):
        assert run.state == "running"
        with pytest.raises(UserError, match="Another process is running"):
            tiny.train()


def test_a_users_own_files_are_not_overwritten(tiny):
    (tiny.folder / "run").mkdir()
    (tiny.folder / "run" / "config.yaml").write_text("mine")
    with pytest.raises(UserError, match="not a run's folder"):
        tiny.train()
    assert (tiny.folder / "run" / "config.yaml").read_text() == "mine"


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_its_checkpoint(tiny):
    words = ["folder_split", "barlow", "optimizer.lr=1e18", "train.checkpoint_minutes=0"]
    with pytest.raises(RunError, match="not finite"):
        tiny.train(*words)
    run = Run(tiny.folder / "run")
    assert run.state == "failed"
    assert all(tensor.isfinite().all() for tensor in checkpoints.read(stored(run)[-1])[0].values())
