"""`embed` and `export`: the encoder that was trained, and nothing of the user's lost."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import ucl_dist
from tests.data.sources.test_rows import FORMS, listed
from tests.images import write_classes
from tests.tiny import rescore
from ucl_dist.cli import main
from ucl_dist.runtime.errors import UserError


def features_of(run, paths):
    encoder = ucl_dist.load_encoder(run.path)
    return encoder(encoder.preprocess(paths)).numpy()


@pytest.mark.parametrize("form", ["folder", *FORMS])
def test_embed_takes_every_form(tiny, form):
    run, rows = tiny.train(), listed(tiny.root / "test", "label")
    paths = [row["path"] for row in rows]
    source = tiny.root / "test" if form == "folder" else FORMS[form](rows, "packed")
    found = np.load(ucl_dist.embed(run.path, source, "new.npz", "eval.batch=2"))
    paths = sorted(paths) if form == "folder" else paths
    np.testing.assert_allclose(found["features"], features_of(run, paths), 1e-5, 1e-5)
    assert [Path(path).name for path in found["paths"]] == [Path(path).name for path in paths]
    assert all(path.startswith(str(tiny.root if form == "csv" else source)) for path in found["paths"])


@pytest.mark.xdist_group("pool")
def test_embed_is_the_same_over_ranks_with_fewer_images_than_ranks_in_its_last_round(tiny, pool):
    run = tiny.train()
    root = write_classes(Path("new").absolute(), "abcde", [(".", 5)])
    pool(3).run(ucl_dist.embed, run.path, root, Path("three.npz").absolute(), "eval.batch=1")
    found = np.load("three.npz")
    assert found["paths"].tolist() == sorted(map(str, root.rglob("*.png")))
    np.testing.assert_allclose(found["features"], features_of(run, found["paths"].tolist()), 1e-5, 1e-5)


def test_an_unreadable_image_is_named_or_listed_and_the_earlier_file_stays(tiny):
    tiny.train()
    write_classes(Path("new"), "a", [(".", 3)])
    Path("new/a/1.png").write_text("no image")
    Path("out.npz").write_text("earlier")
    with pytest.raises(UserError, match=r"1\.png cannot be read"):
        ucl_dist.embed("run", "new", "out.npz")
    assert (Path("out.npz").read_text(), list(Path().glob(".*partial"))) == ("earlier", [])
    assert main(["embed", "run", "new", "--out", "out.npz", "--task", "best", "data.skip_unreadable=true"]) == 0
    found = np.load("out.npz")
    assert (found["paths"].tolist(), found["skipped"].tolist()) == (["new/a/0.png", "new/a/2.png"], ["new/a/1.png"])
    assert len(found["features"]) == 2


def test_onnx_has_a_free_batch_and_the_encoders_features(tiny):
    onnxruntime = pytest.importorskip("onnxruntime")
    run, paths = tiny.train(), sorted(tiny.root.rglob("*.png"))[:7]
    assert main(["export", "run", "--onnx", "--out", "shipped"]) == 0
    pixels = ucl_dist.load_encoder(run.path).preprocess(paths).contiguous().numpy()
    [features] = onnxruntime.InferenceSession("shipped/backbone.onnx").run(None, {"pixels": pixels})
    np.testing.assert_allclose(features, features_of(run, paths), atol=1e-4)


def test_an_export_removes_its_own_stale_files_and_never_a_users(tiny):
    tiny.train()
    for folder in ("birds/images", "cars/images"):
        write_classes(Path(folder), folder[:2], side=len(folder))
        assert main(["export", "run", "--out", "out", "--embeddings", "--on", folder]) == 0
    assert len(list(Path("out").glob("embeddings-images*"))) == 2
    Path("out/notes.txt").write_text("mine")
    assert main(["export", "run", "--out", "out", "--task", "0"]) == 0
    assert {path.name for path in Path("out").iterdir()} == {
        "backbone.safetensors",
        "load.py",
        "notes.txt",
        "preprocessing.json",
        "trained_on.npy",
    }
    source = json.loads(Path("out/preprocessing.json").read_text())["source"]
    assert (source["run"], source["task"]) == ("run", "task-000")
    Path("out/load.py").write_text("mine")
    before = Path("out/backbone.safetensors").read_bytes()
    assert main(["export", "run", "--out", "out"]) == 2
    assert (Path("out/load.py").read_text(), Path("out/backbone.safetensors").read_bytes()) == ("mine", before)


def test_an_edited_config_changes_no_score_and_a_damaged_encoder_is_refused(tiny):
    run = tiny.train()
    expected, image = run.results()["knn"]["all_classes"]["matrix"][-1], next(tiny.root.rglob("*.png"))
    features = features_of(run, image)
    config = yaml.safe_load((run.path / "config.yaml").read_text())
    config["views"]["mean"], config["data"]["size"], config["eval"]["crop"], config["model"]["width"] = (
        [9] * 3,
        8,
        0.3,
        4,
    )
    (run.path / "config.yaml").write_text(yaml.safe_dump(config))
    assert rescore(run.path)["knn"]["all_classes"]["by_task"] == expected
    assert torch.equal(torch.tensor(features_of(run, image)), torch.tensor(features))

    content = bytearray(run.encoder("task-002").read_bytes())
    content[-50] ^= 1
    run.encoder("task-002").write_bytes(content)
    for command in (["eval"], ["export"]):
        assert main([*command, "run"]) == 2
    with pytest.raises(UserError, match="checksum"):
        tiny.config("model.weights=run")


def test_transfer_tables_tell_folders_of_one_name_apart_and_follow_links(tiny, capsys):
    shutil.move(tiny.train().path, "elsewhere")
    Path("all").mkdir()
    Path("all/linked").symlink_to("../elsewhere")
    Path("all/loop").symlink_to(".")
    for folder in ("birds/images", "cars/images"):
        write_classes(Path(folder), "xy", side=20)
    assert main(["eval", "all/linked", "--on", "cars/images"]) == 0
    assert [main(["report", "all", "--on", on]) for on in ("cars/images", "birds/images")] == [0, 2]
