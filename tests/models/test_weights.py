"""Starting from weights as other code saves them."""

import argparse
import json
import re
from collections import defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import ucl_dist
from ucl_dist.cli import main
from ucl_dist.config.schema import Model
from ucl_dist.engine.learner import Learner
from ucl_dist.experiments.registry import Registry
from ucl_dist.models.by_order import matched_by_order
from ucl_dist.models.resnet import ResNet
from ucl_dist.runtime.errors import UserError

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def weights(prefix="", seed=5, **spec):
    torch.manual_seed(seed)
    state = ResNet(Model(**{"width": 2, "blocks": 1, **spec})).state_dict()
    return {prefix + key: torch.rand_like(value) if "running" in key else value for key, value in state.items()}


def started(config):
    return Learner(config, Registry(), 6, 3).backbone.state_dict()


def assert_is_ours(state):
    assert all(torch.equal(state[key], value) for key, value in weights().items())


class AttributeDict(dict):
    pass


class CfgNode(dict):
    pass


class History(list):
    pass


class Trap:
    def __reduce__(self):
        return eval, ("open('sprung', 'w')",)


HEAD = {"fc.weight": torch.ones(3, 16)}
EXTRAS = {"args": argparse.Namespace(lr=1), "best": np.float64(1), "seen": defaultdict(list, a=[1]), "trap": Trap()}
EXTRAS |= {"cfg": CfgNode(lr=CfgNode(base=1)), "recent": deque([1, 2], 5), "history": History([1, 2])}
SAVED = {
    "plain": lambda: {**weights(), **HEAD},
    "ddp and compile": lambda: {"model": weights("module._orig_mod."), "epoch": 3, **EXTRAS},
    "lightning": lambda: {"state_dict": weights("model.encoder."), "hyper_parameters": AttributeDict(lr=1)},
    "solo-learn": lambda: {"state_dict": {**weights("momentum_backbone.", 1), **weights("backbone."), **HEAD}},
    "dino": lambda: {"student": weights("module.backbone.", 1), "teacher": weights("backbone."), **EXTRAS},
    "moco": lambda: {"state_dict": {**weights("module.encoder_k.", 1), **weights("module.encoder_q.")}},
}


@pytest.mark.parametrize("is_zipped", [True, False])
@pytest.mark.parametrize("name", SAVED)
def test_the_usual_wrappers_load_and_run_no_code(tiny, name, is_zipped, messages):
    torch.save(SAVED[name](), "saved.ckpt", _use_new_zipfile_serialization=is_zipped)
    assert_is_ours(started(tiny.config("model.weights=saved.ckpt")))
    assert not Path("sprung").exists()
    assert "Loaded the whole backbone" in messages.text
    assert ("Left out" in messages.text) == (name not in ("ddp and compile", "lightning"))


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (lambda: {key: value for key, value in weights().items() if key != "bn1.bias"}, "Missing: bn1.bias"),
        (lambda: weights(blocks=2), r"Not in the backbone: layer1\.1\.conv1\.weight"),
        (lambda: weights(stem="imagenet"), r"conv1\.weight \[2, 3, 7, 7\] for \[2, 3, 3, 3\]"),
        (lambda: {**weights(), "bn1.bias": torch.full([2], torch.nan)}, "Not finite: bn1.bias"),
        (lambda: {**weights("a."), **weights("b.", 1)}, "a, b. Name one in model.weights_prefix"),
        (lambda: {"layer1.0.conv3.weight": torch.ones(1)}, "seems to be a ResNet with bottlenecks"),
        (lambda: ResNet(Model(width=2, blocks=1)), "state_dict"),
    ],
)
def test_weights_that_do_not_fit_are_refused_by_their_keys(tiny, saved, message):
    torch.save(saved(), "saved.pt")
    with pytest.raises(UserError, match=message):
        started(tiny.config("model.weights=saved.pt"))


def test_a_file_that_is_no_checkpoint_is_called_what_it_is(tiny):
    Path("pointer.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    np.savez("arrays.npz", a=[1])
    for name, kind in {"pointer.safetensors": "a Git LFS pointer", "arrays.npz": "NumPy's arrays"}.items():
        with pytest.raises(UserError, match=f"seems to be {kind}"):
            started(tiny.config(f"model.weights={name}"))


@pytest.mark.parametrize("file", ["saved.pt", "saved.safetensors"])
def test_a_network_that_was_saved_within_a_sequential_is_found_by_its_shapes(tiny, file):
    network = ResNet(Model(width=2, blocks=1))
    network.load_state_dict(weights())
    state = torch.nn.Sequential(*network.children(), torch.nn.Linear(16, 3)).state_dict(prefix="backbone.")
    state["projection_head.0.weight"] = torch.ones(4, 16)
    (torch.save if file == "saved.pt" else safetensors.torch.save_file)(state, file)
    assert_is_ours(started(tiny.config(f"model.weights={file}")))


def test_layers_that_could_be_swapped_are_not_matched_by_their_shapes():
    square, wide = torch.ones(2, 2), torch.ones(3, 2)
    assert matched_by_order({"a.w": square, "b.w": wide}, {"q.w": square, "k.w": wide}) == {"q.w": "a.w", "k.w": "b.w"}
    assert not matched_by_order({"a.w": square, "b.w": square}, {"q.w": square, "k.w": square})


def test_the_prefix_is_chosen_after_the_librarys_renaming(tiny):
    timm = pytest.importorskip("timm")
    own = timm.create_model("test_convnext", num_classes=0).state_dict()
    authors = {}  # as ConvNeXt's authors name them
    for key, tensor in own.items():
        key = re.sub(r"stages\.(\d)\.downsample", r"downsample_layers.\1", key.replace("stem", "downsample_layers.0"))
        key = key.replace(".blocks", "").replace("conv_dw", "dwconv").replace("mlp.fc", "pwconv").replace("head.", "")
        authors[key] = tensor
    torch.save({"model": authors, "probe": {"head.norm.weight": torch.ones(1)}}, "saved.pt")
    loaded = started(tiny.config("model.backbone=timm/test_convnext", "model.weights=saved.pt", "data.size=32"))
    assert all(loaded[key].equal(tensor) for key, tensor in own.items())


def test_recorded_preprocessing_is_taken_on_the_folder_benchmarks():
    def steps(*words):
        config = ucl_dist.load_config(*words)
        return config.data.size, config.eval.crop, config.views.interpolation, config.views.mean[0]

    timm = pytest.importorskip("timm")
    usual = {"mean": [0.25] * 3, "std": [0.5] * 3, "interpolation": "bilinear"}
    timms = {"architecture": "resnet18", "pretrained_cfg": {**usual, "input_size": [3, 160, 160], "crop_pct": 0.95}}
    clips = {"model_cfg": {"vision_cfg": {"image_size": 256}}, "preprocess_cfg": usual}
    for folder, file, name, record in [
        ("timms", "pytorch_model.bin", "config.json", timms),
        ("clips", "open_clip_pytorch_model.bin", "open_clip_config.json", clips),
    ]:
        Path(folder).mkdir()
        torch.save(weights(), Path(folder, file))
        Path(folder, name).write_text(json.dumps(record))
    assert steps("folder_seq", "model.backbone=timms") == (160, 0.95, "bilinear", 0.25)
    assert steps("folder_seq", "model.weights=clips", "eval.crop=0.5") == (256, 0.5, "bilinear", 0.25)
    assert steps("cifar10_seq", "model.weights=clips") == (*steps("cifar10_seq")[:3], 0.25)
    published = timm.get_pretrained_cfg("efficientnet_b2")
    words = "folder_seq", "model.backbone=timm/efficientnet_b2", "model.pretrained=true"
    assert steps(*words) == (published.input_size[1], published.crop_pct, published.interpolation, 0.485)


def test_a_vits_normalisation_is_not_guessed_where_its_tags_differ(tiny):
    pytest.importorskip("timm")
    vit = "model.backbone=timm/vit_base_patch16_224"
    torch.save({"teacher": weights()}, "checkpoint.pth")
    for name in "mae_pretrain_vit_base.pth", "bare.pth":
        torch.save(weights(), name)
    for words in (
        [vit, "model.weights=checkpoint.pth"],
        [vit, "model.weights=mae_pretrain_vit_base.pth"],
        [f"{vit}.dino", "model.weights=bare.pth"],
    ):
        assert tiny.config(*words).views.mean == IMAGENET[0]
    with pytest.raises(UserError, match=r"timm/vit_base_patch16_224\.dino.*views\.mean"):
        tiny.config(vit, "model.weights=bare.pth")
    assert tiny.config(vit, "model.weights=bare.pth", "views.mean=[0,0,0]", "views.std=[1,1,1]").views.mean[0] == 0


def test_a_prefix_picks_the_network(tiny):
    torch.save({"student": weights("backbone."), "teacher": weights("backbone.", 1)}, "saved.pt")
    assert_is_ours(started(tiny.config("model.weights=saved.pt", "model.weights_prefix=student.module.backbone")))


def test_normalisation_is_the_users_or_the_weights_or_the_architectures(tiny, messages):
    safetensors.torch.save_file(weights(), "bare.safetensors")
    safetensors.torch.save_file(weights(), "noted.safetensors", {"mean": "[0.1, 0.2, 0.3]", "std": "1,2,3"})
    views = tiny.config("mcc", "model.weights=bare.safetensors").views
    assert (views.mean, views.std) == IMAGENET
    assert "from the published resnet18" in messages.text
    views = tiny.config("model.weights=noted.safetensors", "views.std=[4,4,4]").views
    assert (views.mean, views.std) == ((0.1, 0.2, 0.3), (4, 4, 4))
    for name, mean in {
        "torchvision/googlenet": 0.5,
        "torchvision/resnet18": 0.485,
        "timm/vit_tiny_patch16_224": 0.5,
    }.items():
        assert tiny.config("simsiam", f"model.backbone={name}", "model.pretrained=true").views.mean[0] == mean


def test_a_run_or_an_export_brings_its_network_and_is_scored_as_it_was_given(tiny, without_reports):
    first = tiny.train("folder_split", name="first")
    assert main(["export", "first", "--out", "shipped"]) == 0
    assert json.loads(Path("shipped/preprocessing.json").read_text())["source"]["task"] == "task-002"
    keys = ["folder_split", "debug", f"data.root={tiny.root}", "data.tasks=3", "stream.epochs=1"]
    keys += ["eval.k=3", "eval.bank_per_class=null", "eval.test_per_class=null"]
    for source in ("first", "shipped"):
        config = ucl_dist.load_config(*keys, f"model.weights={source}")
        assert (config.model.width, config.data.size, config.views.mean[0]) == (2, 16, 0.4914)
        results = ucl_dist.read_results(ucl_dist.train(config))
        assert results["knn"]["all_classes"]["untrained_row"] == first.results()["knn"]["all_classes"]["matrix"][-1]
        assert results["baseline"] == "pretrained"


def test_a_run_knows_its_weights_by_their_content_and_resumes_without_them(tiny, without_reports):
    torch.save(weights(), "saved.pt")
    run = tiny.train("model.weights=saved.pt", "simclr", "model.frozen_statistics=true", "train.stop_after=2")
    torch.save(weights(seed=1), "saved.pt")
    with pytest.raises(UserError, match="weights_checksum"):
        tiny.train("model.weights=saved.pt")
    Path("saved.pt").unlink()
    assert main(["train", "-c", "run/config.yaml"]) == 0
    last = ucl_dist.load_encoder(run.path).backbone
    assert torch.equal(last.bn1.running_var, weights()["bn1.running_var"])
    assert not torch.equal(last.conv1.weight, weights()["conv1.weight"])


def test_only_the_folder_benchmarks_adapt_and_only_if_no_objective_is_named():
    torch.save(weights(), "saved.pt")

    def optimiser(*words):
        return ucl_dist.load_config(*words, "model.weights=saved.pt").optimizer.name

    assert [optimiser("folder_seq"), optimiser("folder_split", "cassle")] == ["adamw"] * 2
    assert [optimiser("folder_seq", "mcc"), optimiser("cifar10_seq"), optimiser("folder_split", "simsiam")] == [
        "lars",
        "lars",
        "sgd",
    ]


ADAMW = ("simclr", "optimizer.name=adamw", "optimizer.lr=1e-4", "optimizer.head_lr=1e-3", "train.precision=fp64")
ADAMW += ("optimizer.schedule=constant", "optimizer.warmup=0")


def test_adamw_is_pytorchs_with_a_rate_for_the_heads(tiny):
    with tiny.trainer(*ADAMW, "optimizer.weight_decay=0.1") as run:
        ours = dict(run.learner.named_parameters())
        theirs = {name: weight.detach().clone() for name, weight in ours.items()}
        spec = run.learner.config.optimizer
        groups = [
            {
                "params": [w],
                "lr": spec.lr if name.startswith("backbone") else spec.head_lr,
                "weight_decay": 0.1 * (w.ndim > 1),
            }
            for name, w in theirs.items()
        ]
        oracle = torch.optim.AdamW(groups)

        def follow(_):
            for name, weight in theirs.items():
                weight.grad = ours[name].grad.clone()
            oracle.step()

        run.learner.objective.adjust_gradients = follow
        run.run(4)
        torch.testing.assert_close(
            {name: weight.detach() for name, weight in ours.items()}, theirs, rtol=1e-9, atol=1e-12
        )


def test_small_weights_take_small_steps(tiny):
    with tiny.trainer(*ADAMW, "optimizer.relative_lr=6e-4", "optimizer.weight_decay=0") as run:
        weights = run.learner.backbone.conv1.weight, run.learner.backbone.bn1.weight, run.learner.backbone.bn1.bias
        weights[0].data *= 0.01 / weights[0].data.square().mean().sqrt()
        before = [weight.detach().clone() for weight in weights]
        run.run()
    # AdamW's first step is its rate, less a little for its epsilon.
    steps = [float((weight.detach() - start).abs().max()) for weight, start in zip(weights, before, strict=True)]
    assert steps == pytest.approx([6e-4 * 0.01, 1e-4, 6e-4 * 1e-3], rel=1e-2)


def test_a_vits_position_embeddings_take_the_size(tiny):
    timm = pytest.importorskip("timm")
    torch.save({"teacher": timm.create_model("test_vit", img_size=64).state_dict()}, "vit.pth")
    assert (
        started(tiny.config("model.backbone=timm/test_vit", "data.size=32", "model.weights=vit.pth"))[
            "pos_embed"
        ].shape[1]
        == 5
    )


def test_dinov2_loads_by_its_name(tiny):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("facebook/dinov2-small", "model.safetensors")
    except Exception as error:
        pytest.skip(f"needs facebook/dinov2-small from the model hub: {error}")
    config = tiny.config("model.backbone=facebook/dinov2-small", "data.size=56")
    assert (config.model.pretrained, config.optimizer.name, config.views.mean) == (True, "adamw", IMAGENET[0])
    with torch.no_grad():
        [features] = Learner(config, Registry(), 6, 3).backbone(
            torch.arange(3 * 56 * 56).view(1, 3, 56, 56).div(99).sin()
        )
    # As transformers' Dinov2Model gives them.
    assert features[:4].tolist() == pytest.approx([-1.7409, 1.5802, 3.1370, -0.2730], abs=1e-3)
