"""`eval`, `export` and the Python interface."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

import ucl_dist
from tests.evaluation.test_knn import oracle
from tests.images import write_classes, write_image
from tests.tiny import Tiny, final_state, rescore
from ucl_dist.cli import main
from ucl_dist.data.sources.folders import class_images, images_in
from ucl_dist.runtime.errors import UserError
from ucl_dist.workflows.export import export

CPU = ["train.device=cpu"]


def features_of(encoder, folder):
    classes = class_images(folder)
    labels = np.repeat(range(len(classes)), [len(paths) for paths in classes.values()])
    return encoder(encoder.preprocess([path for paths in classes.values() for path in paths])).numpy(), labels


@pytest.mark.parametrize(
    "method", [("mcc",), ("folder_split", "pnn"), ("folder_split", "multitask"), ("data.validation=0.3",)], ids=" ".join
)
def test_with_a_runs_own_settings_eval_gives_its_own_numbers(tiny, method):
    run = tiny.train(*method)
    own = run.results()["knn"]
    for task in ("last", 0):
        for name, again in rescore(run.path, task, overrides=CPU)["knn"].items():
            assert (again is None) == (own[name] is None)
            assert again is None or again["by_task"] == own[name]["matrix"][-1 if task == "last" else 0]
            assert again is None or name == "seen_classes" or again["untrained"] == own[name]["untrained"]


@pytest.mark.xdist_group("pool")
def test_eval_is_the_same_on_three_processes(tiny, pool):
    arguments = tiny.train("train.precision=fp64").path, "last", None, ["eval.k=1", *CPU], (), ["linear", "kmeans"]
    assert pool(3).run(rescore, *arguments) == [rescore(*arguments)] * 3


def test_transfer_and_the_linear_probe_match_scikit_learn(tiny, tmp_path):
    run, other = (
        tiny.train("train.precision=fp64"),
        write_classes(tmp_path / "other", "xyz", (("train", 9), ("val", 8)), 20),
    )
    results = rescore(
        run.path,
        on=str(other),
        overrides=["eval.k=7", *CPU],
        protocols=["linear"],
    )
    for task, key in (("last", "accuracy"), ("untrained", "untrained")):
        encoder = ucl_dist.load_encoder(run.path, task)
        (bank, labels), (test, truth) = features_of(encoder, other / "train"), features_of(encoder, other / "val")
        assert results["knn"]["all_classes"][key] == pytest.approx(
            100 * np.mean(oracle(bank, labels, test, 7, 0.07) == truth)
        )
        scale = StandardScaler().fit(bank).transform
        linear = LogisticRegression(max_iter=1000).fit(scale(bank), labels).score(scale(test), truth)
        assert results["linear"][key] == pytest.approx(100 * linear)


def test_eval_refuses_changed_data_training_keys_and_unknown_encoders(tmp_path):
    mine = Tiny(write_classes(tmp_path / "set"), tmp_path)
    with pytest.raises(UserError, match=r"has not finished.*untrained, 0"):
        rescore(mine.train("train.stop_after=8").path)
    run = mine.train()
    with pytest.raises(UserError, match="no encoder for '3'"):
        rescore(run.path, 3)
    with pytest.raises(UserError, match=r"model\.width cannot change"):
        rescore(run.path, overrides=["model.width=8"])
    with pytest.raises(UserError, match="that the run trained on"):
        rescore(run.path, overrides=["data.validation=0.2", *CPU])
    write_image(mine.root / "train" / "a" / "0.png", 99)
    with pytest.raises(UserError, match="does not hold the images"):
        rescore(run.path, overrides=CPU)


def test_reading_a_run_never_imports_its_plug_ins(tiny, tmp_path):
    source = "from torch import nn\nBACKBONES = {'mine': lambda spec: nn.Sequential(nn.Conv2d(3, 4, 16), nn.Flatten())}"
    Path("mine.py").write_text(source)
    plain, own = tiny.train("plugins=[mine.py]"), tiny.train("plugins=[mine.py]", "model.backbone=mine", name="own")
    shutil.copy("mine.py", "trusted.py")
    Path("mine.py").write_text("open('ran', 'w')")
    assert main(["eval", str(plain.path)]) == main(["report", str(tmp_path)]) == main(["export", str(plain.path)]) == 0
    with pytest.raises(UserError, match="--plugin FILE"):
        ucl_dist.load_encoder(own.path)
    assert ucl_dist.load_encoder(own.path, plugins=["trusted.py"])(torch.zeros(1, 3, 16, 16)).shape == (1, 4)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "keys",
    [
        ["views.interpolation=bicubic", "data.max_side=10"],
        ["model.width=64", "model.blocks=2", "model.stem=imagenet"],
        ["model.width=10", "model.stem=imagenet", "model.norm=group", "model.activation=mish"],
        ["model.backbone=torchvision/shufflenet_v2_x0_5"],
        ["model.backbone=timm/test_efficientnet"],
    ],
    ids=str,
)
def test_an_export_gives_the_same_features_without_ucl_dist(tiny, keys):
    if "timm" in keys[0]:
        pytest.importorskip("timm")
    run = tiny.train("folder_split", "stream.epochs=1", "stream.per_task=4", "optimizer.lr=1e-6", "data.size=40", *keys)
    out = export(run.path, "last", embeddings=True, overrides=CPU)
    assert "ucl_dist" not in (out / "load.py").read_text()
    snippet, stored = runpy.run_path(str(out / "load.py")), np.load(out / "embeddings.npz")
    assert [Path(path).parent.name for path in stored["test_paths"]] == stored["classes"][
        stored["test_labels"]
    ].tolist()
    images = torch.stack([snippet["preprocess"](Image.open(path)) for path in stored["test_paths"]])
    with torch.no_grad():
        np.testing.assert_allclose(snippet["load_model"]()(images), stored["test_features"], atol=1e-4, rtol=1e-3)


def test_an_export_and_the_encoder_preprocess_every_kind_of_file_alike(tiny, real):
    run = tiny.train("stream.per_task=2", "data.range=[0,65535]")
    preprocess, encoder = (
        runpy.run_path(str(export(run.path) / "load.py"))["preprocess"],
        ucl_dist.load_encoder(run.path),
    )
    for path in images_in(real("image-formats")):
        torch.testing.assert_close(preprocess(Image.open(path))[None], encoder.preprocess(path), atol=1e-3, rtol=0)
        assert torch.equal(encoder.preprocess([Image.open(path)]), encoder.preprocess(path))


def test_a_pretrained_resnet_scores_what_timm_and_scikit_learn_give(real, without_reports):
    timm = pytest.importorskip("timm")
    try:
        model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    except (OSError, RuntimeError) as error:
        pytest.skip(f"needs timm/resnet18.a1_in1k from the model hub: {error}")
    root, wnids = real("imagenet100"), sorted(path.name for path in (real("imagenet100") / "train").iterdir())[:5]
    Path("classes.txt").write_text("\n".join(wnids))
    keys = [
        f"data.root={root}",
        "data.classes=classes.txt",
        "data.tasks=1",
        "data.loader=direct",
        "train.stop_after=0",
        "eval.k=20",
    ]
    keys += [
        "model.backbone=timm/resnet18.a1_in1k",
        "model.pretrained=true",
        "eval.crop=0.95",
        "model.projector_hidden=8",
    ]
    run = ucl_dist.train(ucl_dist.load_config("imagenet100_seq", *keys))
    from ucl_dist.engine.checkpoints import Checkpoints

    [ours] = Checkpoints(run / "checkpoints").newest()[1]["position"]["evaluations"][0]["all_classes"]

    transform, splits = timm.data.create_transform(**timm.data.resolve_model_data_config(model)), []
    for split in ("train", "val"):
        classes = class_images(root / split, wnids).values()
        with torch.no_grad():
            features = [
                model(torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])) for paths in classes
            ]
        splits += [torch.cat(features).numpy(), np.repeat(range(5), [len(paths) for paths in classes])]
    theirs = 100 * np.mean(oracle(*splits[:3], 20, 0.07) == splits[3])
    assert theirs > 70
    assert ours == pytest.approx(theirs, abs=2)


@pytest.mark.parametrize("words", [("byol", "objective.scored=average"), ("byol", "cmp"), ("dino",)], ids=" ".join)
def test_a_moving_average_is_what_is_scored_and_saved_with_statistics_of_its_own(tiny, words):
    run = tiny.train("folder_split", *words, "stream.epochs=1")
    prefix = "learner/objective." + ("teacher.0." if "dino" in words else "slow_backbone.")
    state = final_state(run)
    for name, saved in ucl_dist.load_encoder(run.path, "last").backbone.state_dict().items():
        if "num_batches" not in name:
            np.testing.assert_array_equal(saved, state[prefix + name])
    for name in "conv1.weight", "bn1.running_var":
        assert (state[prefix + name] != state[f"learner/backbone.{name}"]).any()
    assert (state[prefix + "bn1.running_var"] != 1).all()
    assert (
        rescore(run.path, overrides=CPU)["knn"]["all_classes"]["by_task"]
        == run.results()["knn"]["all_classes"]["matrix"][-1]
    )
