import json
from pathlib import Path

import pytest

from tests.engine.test_invariants import METHODS
from ucl_dist.cli import main
from ucl_dist.data.shards.build import prepare
from ucl_dist.data.shards.size_estimate import of_data
from ucl_dist.engine.dry_run import DryRun
from ucl_dist.engine.ranks import Ranks
from ucl_dist.experiments.identity import experiment
from ucl_dist.experiments.loading import load_config
from ucl_dist.experiments.registry import Registry
from ucl_dist.workflows.assembly import Assembly
from ucl_dist.workflows.planning import evaluations, speeds


def plan(capsys, *words):
    capsys.readouterr()
    assert main(["plan", "--json", *map(str, words)]) == 0
    return json.loads(capsys.readouterr().out)


# CLIMB's memory shrinks and grows by the images' values. One this small may then hold less than a draw.
@pytest.mark.parametrize("method", [method for method in METHODS if "climb" not in method], ids=" ".join)
def test_steps_and_crops_are_those_of_the_run(tiny, method):
    config = tiny.config(*method)
    planned = DryRun(config, Registry(), of_data(config.data).manifest, "cpu", "fp32").totals()
    with tiny.trainer(*method) as run:
        run.run(run.stream.iterations)
    assert planned == (len(run.outcomes), sum(outcome.crops for outcome in run.outcomes))


@pytest.mark.parametrize("method", METHODS[-5:] + METHODS[3:5], ids=" ".join)
def test_a_methods_step_runs_on_shapes_alone(tiny, method):
    config = tiny.config(*method)
    dry_run = DryRun(config, Registry(), Assembly(config, Ranks(config.train)).prepared.manifest, "cuda", "bf16")
    assert dry_run.step_cost(1, None).flops > 0
    assert not dry_run.failures


def test_the_headline_needs_no_data_and_leaves_no_file(capsys):
    planned = plan(capsys, "--nodes", 4, "--config", "imagenet100_seq", "--gpu-memory", 24, "data.download=true")
    assert (planned["steps"], planned["crops"]) == (3600, 3600 * 4000 - 3 * 2000)
    assert (planned["fits"], planned["fewest_gpus"], planned["gpu_hours_estimated"]) == (True, 3, True)
    assert planned["petaflop"] == pytest.approx(14.4e6 * 3 * 2 * 1.814e9 / 1e15, rel=0.02)  # ResNet-18's 1.814 GMAC
    assert planned["runs"][0]["micro_batch"] is None
    assert planned["runs_per_gpu"] is None  # a run on several GPUs shares none
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("name", "tasks", "images"),
    [
        ("cifar100_seq", 20, 50_000),
        ("cifar10_seq_im", 10, 35_000),
        ("tinyimagenet_split", 20, 50_000),
        ("core50_recordings", 8, 119_900),
        ("imagenet1k_seq", 10, 1_281_000),
    ],
)
def test_public_benchmarks_have_their_published_sizes(name, tasks, images):
    config = load_config([name])
    sizes = DryRun(config, Registry(), of_data(config.data).manifest, "cuda", "bf16").stream.sizes
    assert (len(sizes), sum(sizes)) == (tasks, images)


def test_the_disk_for_shards_is_known_before_they_are_built(real):
    pytest.importorskip("ffcv")
    data = load_config(["imagenet100_seq"], [f"data.root={real('imagenet100')}"]).data
    expected = of_data(data).shard_bytes
    built = sum(path.stat().st_size for path in prepare(data).folder.glob("*.beton"))
    assert expected == pytest.approx(built, rel=0.2)
    assert of_data(data).shard_bytes == built


def test_a_sweep_adds_up_and_shows_each_run(tiny, capsys):
    words = [*tiny.arguments("train.device=auto"), "--seeds", 0, 1, "--grid", "views.count=2", "views.count=4"]
    planned = plan(capsys, *words)
    assert [run["crops"] for run in planned["runs"]] == [328, 328, 656, 656]
    assert (planned["steps"], planned["crops"]) == (4 * 18, 2 * 328 + 2 * 656)
    assert planned["peak_gib"] == planned["runs"][-1]["peak_gib"] > planned["runs"][0]["peak_gib"]
    assert main(["plan", *map(str, words), "--gpu-memory", "0.00001"]) == 0
    shown = capsys.readouterr().out
    assert shown.count("does not fit") == 5
    assert "an estimate for an H100" in shown


def test_hours_are_an_estimate_until_a_run_on_that_device_backs_them(tiny, capsys):
    words = tiny.arguments("train.device=auto", "train.precision=fp32", "seed=1", name=None)
    run = tiny.train(name=None)
    assert plan(capsys, *words)["gpu_hours_estimated"]  # that was on a CPU
    record = run.record()
    record["starts"][0]["device"] = "NVIDIA A40"
    (run.path / "run.json").write_text(json.dumps(record))

    backed = plan(capsys, *words, "--gpu", "a40")
    assert not backed["gpu_hours_estimated"]
    assert backed["gpu_hours"] == pytest.approx(run.results()["seconds"] / 3600)
    for other in (["--gpu", "H100"], ["--nodes", 2], ["model.width=4"]):
        assert plan(capsys, *words, *other)["gpu_hours_estimated"]

    record["starts"][0]["runs_on_gpu"] = 2  # so it was slower than it would be alone
    (run.path / "run.json").write_text(json.dumps(record))
    assert plan(capsys, *words)["gpu_hours_estimated"]


def test_the_images_that_evaluation_encodes_are_those_of_the_run(tiny):
    run = tiny.train("eval.every_steps=4")
    config = tiny.config("eval.every_steps=4")
    dry_run = DryRun(config, Registry(), of_data(config.data).manifest, "cpu", "fp32")
    results = run.results()
    encoded = len(results["evaluations"]) * (results["images"]["bank"] + results["images"]["test"])
    # One that is due at a task's end is counted twice.
    assert encoded <= evaluations.images_encoded(dry_run, results["steps"]) <= encoded * 8 / 7


def test_a_gpu_that_waits_for_its_host_is_given_more_runs_while_it_has_room_and_cores(tiny, capsys, monkeypatch):
    monkeypatch.setattr(speeds, "host_seconds", lambda *_: 1.0)
    words = [*tiny.arguments("train.device=auto"), "--seeds", 0, 1, 2, 3]
    alone = plan(capsys, *words, "--cpus-per-task", 6)
    assert alone["gpu_hours"] - alone["evaluation_hours"] == pytest.approx(4 * 18 / 3600)
    assert alone["runs_per_gpu"] == 6
    packed = plan(capsys, *words, "--runs-per-gpu", 4, "--gpu-memory", 3.9)
    assert packed["gpu_hours"] == pytest.approx(alone["gpu_hours"] / 4)
    assert (packed["runs_per_gpu"], packed["fits"]) == (3, False)  # each run's context takes 1 GiB


def test_a_benchmark_backs_them_too(tiny, capsys):
    step = {"workload": speeds.workload(experiment(tiny.config()), "bf16"), "ours": 2.0}
    Path("gpu-check.json").write_text(json.dumps({"device": "NVIDIA A40", "measurements": {"steps": {"a": step}}}))
    planned = plan(capsys, *tiny.arguments("train.device=auto"))
    assert planned["evaluation_hours"] > 0  # which a benchmark does not time
    assert planned["gpu_hours"] == pytest.approx(656 / 2 / 3600 + planned["evaluation_hours"], rel=1e-9)
    assert planned["runs"][0]["measured_by"] == "gpu-check.json, on NVIDIA A40"


def test_a_plug_in_that_needs_values_is_named_and_the_rest_is_counted(tiny, capsys):
    Path("mine.py").write_text(
        "from ucl_dist.strategies.strategy import Strategy\n"
        "class Mine(Strategy):\n"
        "    def loss(self, step): return {'mine': step.embeddings.sum() * step.embeddings.detach().numpy().max()}\n"
        "STRATEGIES = {'mine': Mine}"
    )
    planned = plan(capsys, *tiny.arguments("plugins=[mine.py]", "strategies.mine={}"))
    assert planned["runs"][0]["left_out"] == ["Mine.loss"]
    assert planned["petaflop"] == plan(capsys, *tiny.arguments())["petaflop"]


def test_a_model_that_needs_values_has_no_estimate_and_still_trains(tiny, capsys, monkeypatch):
    Path("mine.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Conv2d):\n"
        "    def forward(self, x):\n"
        "        while not x.isfinite().all(): pass\n"
        "        return super().forward(x).flatten(1)\n"
        "BACKBONES = {'mine': lambda _: Net(3, 4, 16)}"
    )
    words = ["plugins=[mine.py]", "model.backbone=mine", "stream.per_task=2"]
    planned = plan(capsys, *tiny.arguments(*words))
    assert (planned["steps"], planned["peak_gib"]) == (2, None)
    monkeypatch.setattr("ucl_dist.engine.footprint.surely_fits", lambda *_: False)
    assert tiny.train(*words).finished


def test_your_own_images_must_be_there(capsys):
    assert main(["plan", "-c", "folder_seq", "data.root=nowhere"]) == 2
    assert "no folder" in capsys.readouterr().err


def test_the_disk_for_checkpoints_is_about_what_a_run_leaves(tiny, capsys, without_reports):
    words = ("simclr", "stream.repeats=1", "model.width=16")
    planned = plan(capsys, *tiny.arguments(*words), "--gpus-per-node", 0)["checkpoint_gib"] * 2**30
    left = sum(path.stat().st_size for path in tiny.train(*words).path.glob("checkpoints/*"))
    assert 0.95 * left < planned < 1.4 * left
