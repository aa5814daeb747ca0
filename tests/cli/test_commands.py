"""Commands as a user types them."""

import os
import pty
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.tiny import CHECKOUT, PRECISE, assert_same_run, command, environment, own_processes
from ucl_dist.cli import main
from ucl_dist.engine.checkpoints import Checkpoints
from ucl_dist.experiments.runs import Run, find_runs
from ucl_dist.runtime.errors import RunError

FAILING = """
import os
from ucl_dist.strategies.strategy import Strategy

class Failing(Strategy):
    def after_step(self, step):
        if step.task == 1 and os.environ.get("RANK") == "1":
            {failure}

STRATEGIES = {{"failing": Failing}}
"""


def failing_plugin(folder, failure):
    (folder / "failing.py").write_text(FAILING.format(failure=failure))
    return ["folder_split", f"plugins=[{folder / 'failing.py'}]", "strategies.failing={}"]


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)


def test_quickstart_learns(capsys):
    assert main(["train", "-c", "quickstart", "data.per_class=40"]) == 0
    [run] = find_runs([Path("runs")])
    knn = run.results()["knn"]["all_classes"]
    assert knn["accuracy"] > knn["untrained"] + 10
    assert "\x1b" not in capsys.readouterr().out


def test_real_imagenet100_is_built_and_trained_on_three_processes(real):
    pytest.importorskip("ffcv")
    root = f"data.root={real('imagenet100')}"
    build = [sys.executable, CHECKOUT / "tools" / "build_ffcv.py", "--config", "imagenet100_seq", root]
    assert "4,100 images, 20 shards" in subprocess.check_output(build, env=environment(), text=True)
    done = command("train", "-c", "imagenet100_seq", "-c", "debug", "--procs", "3", root)
    assert (done.returncode, done.stderr) == (0, "")
    assert "Building" not in done.stdout
    assert done.stdout.count("After task 9") == 1
    [run] = find_runs([Path("runs")])
    assert (run.results()["world_size"], run.results()["loader"]) == (3, "ffcv")
    assert {line["task"] for line in run.metrics()} == set(range(10))


def test_torchrun_gives_the_run_of_one_process(tiny):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "-m", "ucl_dist"]
    subprocess.run([*launcher, "train", *tiny.arguments(*PRECISE, name="two")], env=environment(), check=True)
    two = Run(tiny.folder / "two")
    assert two.results()["world_size"] == 2
    assert_same_run(two, tiny.train(*PRECISE), exact=False)


@pytest.mark.parametrize(
    ("failure", "message"),
    [("raise ValueError('my bug')", "ValueError: my bug"), ("os.kill(os.getpid(), 9)", "Rank 1 was killed by SIGKILL")],
)
def test_one_ranks_failure_ends_them_all(tiny, failure, message):
    done = command(
        "train", "--procs", "2", *tiny.arguments(*failing_plugin(tiny.folder, failure)), prefix=own_processes()
    )
    assert done.returncode == 1
    assert message in done.stderr
    assert Run(tiny.folder / "run").state in ("failed", "stopped")


def impatient(*words):
    """`ucl-dist WORDS` with waits of seconds for those of minutes, in its ranks too."""
    Path("impatient").mkdir()
    Path("impatient/sitecustomize.py").write_text(
        "import ucl_dist.runtime.processes, ucl_dist.runtime.console as console\n"
        "ucl_dist.runtime.processes.GRACE_SECONDS, console.SILENT_SECONDS = 2, 2"
    )
    variables = environment()
    variables["PYTHONPATH"] += f":{Path('impatient').absolute()}"
    line = [*own_processes(), sys.executable, "-m", "ucl_dist", *words]
    return subprocess.run(line, env=variables, capture_output=True, text=True, timeout=200)


def test_a_frozen_rank_is_waited_for_aloud_and_not_for_long(tiny):
    words = [*failing_plugin(tiny.folder, "os.kill(os.getpid(), 19)"), "train.timeout_minutes=0.25"]
    done = impatient("train", "--procs", "2", *tiny.arguments(*words))
    assert done.returncode == 1
    assert re.search(r"For 0:00:0\d: rank 0 on .* after step 7", done.stderr)
    assert "Rank 0 waited train.timeout_minutes=0.25 for a rank that does not answer" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_signal_ends_the_ranks_though_one_is_frozen(tiny):
    words = failing_plugin(tiny.folder, "os.kill(os.getppid(), 15); os.kill(os.getpid(), 19)")
    done = impatient("train", "--procs", "2", *tiny.arguments(*words))
    assert done.returncode == 128 + signal.SIGTERM
    assert "did not stop, and were killed" in done.stderr


def test_a_loss_that_is_not_finite_ends_all_ranks_with_one_message(tiny):
    done = command("train", "--procs", "2", *tiny.arguments("folder_split", "barlow", "optimizer.lr=1e18"))
    assert done.returncode == 1
    assert done.stderr.count("not finite") == 1
    assert "not finite" in (tiny.folder / "run" / "report.html").read_text()
    assert "Traceback" not in done.stderr


def test_ctrl_c_saves_on_a_terminal_and_a_killed_launcher_leaves_no_rank(tiny):
    line = [sys.executable, "-m", "ucl_dist", "train", "--procs", "2", *tiny.arguments("stream.repeats=500")]
    run, (screen, terminal) = Run(tiny.folder / "run"), pty.openpty()
    launcher = subprocess.Popen(
        line, env={**environment(), "TERM": "xterm", "COLUMNS": "120"}, stdout=terminal, stderr=subprocess.PIPE
    )
    shown = b""
    while b"crops/s" not in shown:
        shown += os.read(screen, 4096)
    assert re.search(rb"Training.*%.*task 0  loss", shown)
    launcher.send_signal(signal.SIGINT)
    assert f"saved at step {len(run.metrics()) if launcher.wait(60) else 0}." in launcher.communicate()[1].decode()
    assert launcher.returncode == 130

    steps, launcher = len(run.metrics()), subprocess.Popen(line, env=environment())
    wait_until(lambda: len(run.metrics()) > steps)
    ranks = psutil.Process(launcher.pid).children()
    launcher.kill()
    launcher.wait()
    assert len(ranks) == 2
    wait_until(lambda: run.state == "stopped", 20)


def test_a_mistake_is_a_few_lines_and_status_2(capsys):
    assert main(["train", "-c", "cifar10_seq", "data.root=nowhere"]) == 2
    assert "Point data.root at your copy" in capsys.readouterr().err
    assert not list(Path().iterdir())


def test_a_local_sweep_goes_on_past_a_failure_and_repeats_only_the_unfinished(tiny, capsys, without_reports):
    line = [
        "train",
        *tiny.arguments("folder_split", "barlow"),
        "--grid",
        "optimizer.lr=1e18",
        "optimizer.lr=0.01",
        "--seeds",
        "0",
        "1",
    ]
    assert main(line) == 1
    assert "optimizer.lr=1e18 seed=1" in capsys.readouterr().err
    runs = find_runs([tiny.folder / "run"])
    assert sorted(run.state for run in runs) == ["failed", "failed", "finished", "finished"]
    main(line)
    assert sorted(len(run.record()["starts"]) for run in runs) == [1, 1, 2, 2]

    capsys.readouterr()
    assert main(["status", str(tiny.folder / "run")]) == 0
    shown = capsys.readouterr().out
    assert (
        len(re.findall(r"finished +100% +[\d.]+ \(untrained [\d.]+; all_classes kNN, k=3, test; 42 in the bank", shown))
        == 2
    )
    assert len(re.findall(r"failed .*error.txt", shown)) == 2


def test_the_wheel_holds_the_presets_and_trains_outside_the_checkout(tmp_path):
    pytest.importorskip("hatchling")
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, CHECKOUT], check=True, capture_output=True
    )
    [wheel] = tmp_path.glob("*.whl")
    subprocess.run([sys.executable, "-m", "zipfile", "-e", wheel, tmp_path / "site"], check=True)
    script = f"""import sys; sys.modules["ffcv"] = None; sys.path.insert(0, {str(tmp_path / "site")!r})
import ucl_dist.cli; assert "site" in ucl_dist.__file__
sys.exit(ucl_dist.cli.main(["train", "-c", "quickstart", "-c", "debug"]))"""
    assert "FFCV is not installed" in subprocess.check_output([sys.executable, "-c", script], text=True)
    assert len(list(Path("runs").glob("*/report.html"))) == 1


@pytest.mark.parametrize("saves", [True, False], ids=["in a run's last save", "when the save fails"])
def test_a_signal_stops_a_sweep_whenever_it_comes(tiny, monkeypatch, without_reports, saves):
    save = Checkpoints.save

    def signalled(checkpoints, tensors, state, *rest):
        if state["position"]["evaluations"][-1]["row"] == 2:
            signal.raise_signal(signal.SIGTERM)
            if not saves:
                raise RunError("The disk is full.")
        save(checkpoints, tensors, state, *rest)

    monkeypatch.setattr(Checkpoints, "save", signalled)
    assert main(["train", *tiny.arguments(), "--seeds", "0", "1", "2"]) == (128 + signal.SIGTERM if saves else 1)
    states = [run.state for run in find_runs([tiny.folder / "run"])]
    assert states == (["finished", "stopped"] if saves else ["failed"])
