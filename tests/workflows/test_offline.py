"""The offline benchmarks train on their datasets' own layouts."""

import math

import pytest

import ucl_dist
from tests.images import write_image


def core50(root):
    for s in range(1, 12):
        for o in range(1, 51):
            write_image(root / f"s{s}" / f"o{o}" / f"C_{s:02d}_{o:02d}_000.png", 50 * s + o)
    return root


@pytest.mark.parametrize(
    ("benchmark", "sample", "tasks"),
    [
        ("imagenet100_split", "imagenet100", 10),
        ("tinyimagenet_split", "tiny-imagenet-200", 20),
        ("core50_split", "", 10),
    ],
)
def test_an_offline_benchmark_trains_through_its_tasks(benchmark, sample, tasks, real, tmp_path, without_reports):
    root = real(sample) if sample else core50(tmp_path / "core50_128x128")
    keys = ["data.loader=direct", "stream.per_task=8", "eval.bank_per_class=1", "eval.test_per_class=1", "eval.k=1"]
    run = ucl_dist.train(ucl_dist.load_config(benchmark, "atd", "debug", f"data.root={root}", *keys))
    lines, results = ucl_dist.read_metrics(run), ucl_dist.read_results(run)
    assert [line["task"] for line in lines] == sorted([*range(tasks)] * 2)
    assert all(math.isfinite(line["loss"]) for line in lines)
    assert len(results["knn"][results["headline"]]["matrix"]) == tasks
    assert results["headline"] == "within_task"
