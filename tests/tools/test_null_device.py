"""Steps at full size on the null device, which runs PyTorch's own CUDA host code, Inductor and Triton's compiler."""

import gc
import json
import os
from unittest.mock import patch

import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import ucl_dist
from benchmarks.looping import looping
from rehearsal import count as counting
from rehearsal.peers import one_of
from rehearsal.runtime import tally
from tests.images import write_classes
from tests.tiny import rehearsed
from tests.workflows.test_plan import plan
from ucl_dist.config.schema import Train
from ucl_dist.engine.graphs.captured import Captured
from ucl_dist.engine.ranks import Ranks

VIEWS = {"_resize_down", "_resize_across", "_colour", "_blur_across", "_blur_down"}
on_null_device = pytest.mark.null


def count(*words):
    gc.collect()
    torch.cuda.empty_cache()
    return counting.count(counting.parse([*map(str, words), "data.loader=direct"]))


@pytest.fixture
def imagenet(real, tmp_path_factory):
    return f"data.root={real('imagenet100')}", f"data.shards={tmp_path_factory.getbasetemp() / 'counted-shards'}"


@pytest.fixture(scope="module")
def cifar(tmp_path_factory):
    """Two tasks of two batches."""
    root = write_classes(tmp_path_factory.mktemp("cifar") / "set", "abcd", (("train", 128), ("test", 1)), side=32)
    return "data.dataset=folder", "data.tasks=2", f"data.root={root}"


@pytest.mark.parametrize("capability", ["80", "90"])
def test_the_command_counts_a_step_whose_kernels_are_compiled_for_that_gpu(tiny, capability, tmp_path):
    presets, keys = tiny.words("folder_split", "views.blur=1", "views.interpolation=bicubic", "train.compile=true")
    (tmp_path / "mine.py").write_text(
        "from torch import nn\n"
        "BACKBONES = {'mine': lambda _: nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten())}"
    )
    keys = [key for key in keys if not key.startswith("model.")] + ["plugins=[mine.py]", "model.backbone=mine"]
    caches = {"TRITON_CACHE_DIR": str(tmp_path / "triton"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    line = ["count", "--json", "--ranks", 2, "--warm", 0, "--steps", 1, *presets, *keys, "stream.epochs=9"]
    done = rehearsed(*line, SIM_SM=capability, TORCHINDUCTOR_COMPILE_THREADS="1", **caches)
    assert done.returncode == 0, done.stderr
    counts = json.loads(done.stdout)
    assert {"host_ms", "launches", "waits", "pinned_gib"} <= counts.keys()
    launched = {name for name in counts["kernels"] if name in VIEWS or name.startswith("triton_")}
    assert launched > VIEWS
    for name in launched:
        assert f".target sm_{capability}" in next(tmp_path.glob(f"triton/*/{name}.ptx")).read_text()


@on_null_device
@pytest.mark.parametrize(
    ("words", "graphs", "most_launches"),
    [
        (("cifar10_split",), 7, 60),
        (("cifar10_split", "barlow", "lump", "atd"), 7, 280),
        (("cifar100_budget",), 5, 65),
    ],
    ids=str,
)
def test_a_small_step_is_a_few_graphs_and_waits_only_for_the_last_steps_log(cifar, words, graphs, most_launches):
    counts = count(*words, *cifar, "--steps", 1)
    assert (counts["graph_launches"], counts["waits"]) == (graphs, 1)
    assert counts["launches"] <= most_launches
    assert sum(counts["kernels"].get(name, 0) for name in VIEWS) == 3
    assert counts["pinned_gib"] < 0.01


@on_null_device
def test_a_gradient_for_each_image_takes_few_launches(cifar):
    counts = count("cifar100_split", "supervised", "gss", *cifar, "--warm", 5, "--steps", 1)
    assert counts["launches"] / 129 < 50


@on_null_device
@pytest.mark.parametrize(("ranks", "graphs"), [(4, 0), (32, 52)])
def test_a_rank_of_the_headline_command(imagenet, ranks, graphs, capsys):
    counts = count("imagenet100_seq", *imagenet, "--ranks", ranks, "--rank", ranks - 1, "--steps", 3)
    assert (counts["micro_batch"], counts["images_not_read_ahead"], counts["graph_launches"]) == (None, 0, graphs)
    assert counts["launches"] <= (220 if graphs else 900)
    assert counts["waits"] <= 4 / 3  # for the last step's log, and once a batch to evict
    if not graphs:
        planned = plan(capsys, "--nodes", ranks, "-c", "imagenet100_seq")
        assert planned["peak_gib"] == pytest.approx(counts["peak_gib"], rel=0.15)


@on_null_device
def test_the_papers_step_on_one_gpu_has_no_batch_norm_kernel_that_leaves_it_idle(imagenet):
    kernels = count("imagenet100_seq", *imagenet, "--warm", 0, "--steps", 1)["kernels"]
    norms = [name for name in kernels if "batch_norm" in name and ("statistics" in name or "backward" in name)]
    assert norms
    assert all("channels_last" in name for name in norms)
    assert sum(kernels[name] for name in VIEWS) == 5


@on_null_device
def test_the_papers_step_compiles_without_atomic_additions_or_much_pinned_memory(imagenet, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    with torch._inductor.config.patch(compile_threads=1):
        counts = count("imagenet100_seq", *imagenet, "train.compile=true", "--warm", 0, "--steps", 1)
    assert any(name.startswith("triton_") for name in counts["kernels"])
    assert counts["pinned_gib"] < 1
    sources = [path.read_text() for path in tmp_path.glob("inductor/*/*.py")]
    assert any("max_pool" in source for source in sources)
    assert not any("tl.atomic_add" in source for source in sources)


@on_null_device
def test_a_growing_replay_starts_no_search_for_cudnns_kernels(cifar):
    """A search runs each convolution again, so a new shape would launch more than one that is known."""
    with looping(ucl_dist.load_config("cifar100_budget", *cifar, "model.width=24")) as (loop, _):
        launches = set()
        for _ in range(9):
            with tally() as calls:
                loop.advance()
            launches |= {one.times for one in calls if one.name == "cudnnBackendExecute"}
    assert len(launches) == 1


@on_null_device
def test_dropping_a_graph_frees_nothing_that_another_uses():
    def outside_the_graphs():
        segments = torch.cuda.memory_snapshot()
        return sum(one["allocated_size"] for one in segments if one["segment_pool_id"] == (0, 0))

    x = torch.ones(64, 64, device="cuda")
    graphs = [Captured(lambda x: x @ x, [x], [], None) for _ in range(2)]
    for graph in graphs:
        assert graph.rehearse([x])
        graph.capture()
    before = outside_the_graphs()
    del graph, graphs[1]
    assert before - outside_the_graphs() == x.nbytes  # its own copy of the input, and no workspace of cuBLAS's


@on_null_device
def test_a_spoilt_capture_leaves_the_generator_and_the_allocator_as_they_were():
    x = torch.ones(2**20, device="cuda")
    graph = Captured(lambda x: (x + 1, torch.cuda.synchronize())[0], [x], [], None)
    with pytest.raises(RuntimeError):
        graph.capture()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    torch.rand(2**26, device="cuda")
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == before


@pytest.mark.gpu
def test_mixed_precision_leaves_the_environment_alone():
    """NCCL's threads read it while a step runs."""
    ranks = Ranks(Train(device="cuda", precision="bf16"))
    with patch.object(os._Environ, "__delitem__") as deleted, ranks.autocast():
        assert torch.get_autocast_dtype("cuda") == torch.bfloat16
    assert not deleted.called


RUNS = [
    ("imagenet100_seq", "stream.per_task=125"),  # nothing to replay, the usual step, and a short last one
    ("imagenet100_seq", "stream.per_task=125", "model.bn_views=2"),
    ("imagenet100_split", "barlow", "lump", "atd", "stream.per_task=200", "stream.epochs=1"),
]
BACKBONES = ["resnet18", "torchvision/resnet50", "torchvision/mobilenet_v2", "timm/vit_small_patch16_224"]


@on_null_device
@settings(max_examples=3, suppress_health_check=list(HealthCheck))
@given(
    words=st.sampled_from(RUNS),
    backbone=st.sampled_from(BACKBONES),
    gib=st.integers(7, 79),
    ranks=st.sampled_from([1, 2, 3, 8]),
)
@example(words=RUNS[0], backbone="torchvision/resnet50", gib=79, ranks=1)
def test_whatever_plan_accepts_runs(imagenet, capsys, words, backbone, gib, ranks):
    words = [*words, imagenet[0], "data.loader=direct", "data.tasks=2", f"model.backbone={backbone}"]
    line = [part for word in words for part in ([word] if "=" in word else ["-c", word])]
    if not plan(capsys, *line, "--nodes", ranks, "--gpu-memory", gib)["fits"]:
        return
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(gib * 2**30 / torch.cuda.get_device_properties(0).total_memory)
    try:
        with one_of(ranks), looping(ucl_dist.load_config(*words)) as (loop, lines):
            for _ in range(loop.stream.iterations):
                loop.advance()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert len({line["crops"] for line in lines}) > 1
