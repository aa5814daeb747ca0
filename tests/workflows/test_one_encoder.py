"""An encoder is one thing: every way out of a run gives the features that the run scored."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import ucl_dist
from tests.images import picture, write_classes
from tests.stored.make import scored_features
from tests.tiny import Tiny, rescore
from tests.workflows.verdicts import always
from ucl_dist.cli import main
from ucl_dist.engine import checkpoints
from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.storage import aside
from ucl_dist.workflows.export import export
from ucl_dist.workflows.training import train

pytestmark = pytest.mark.usefixtures("without_reports")

SHORT = ("folder_split", "stream.epochs=1", "stream.per_task=5", "optimizer.lr=1e-3")
VIT = ("model.backbone=timm/vit_tiny_patch16_224", "model.args.embed_dim=6", "model.args.depth=1")
DINO = ("dino", "views.groups.local.size=8", "objective.prototypes=4")
PLUGIN = """
from torch import nn
from ucl_dist.objectives.simsiam import SimSiam

class Projected(SimSiam):
    def __init__(self, options, learner):
        super().__init__(options, learner)
        self.whole = [nn.Sequential(learner.backbone, nn.Tanh())]

    def scored(self):
        return self.whole[0]

def small(spec):
    return nn.Sequential(nn.Conv2d(3, 4, 3, dilation=spec.args["gap"]), nn.AdaptiveAvgPool2d(2), nn.Flatten())

OBJECTIVES = {"projected": Projected}
BACKBONES = {"small": small}
"""
NETWORKS = {
    "resnet": ("model.stem=imagenet", "model.zero_residual=true"),
    "mish": ("model.activation=mish", "barlow", "cassle"),
    "group norm and an average": ("model.norm=group", "byol", "objective.scored=average"),
    "vit that pads": (*VIT, "model.args.patch_size=7", *DINO),
    "vit that crops": (*VIT, "model.args.patch_size=7"),
    "vit for any size": (*VIT, "model.args.patch_size=2", "model.args.global_pool=avg", *DINO),
    "torchvision": ("model.backbone=torchvision/shufflenet_v2_x0_5",),
    "plug-in": ("plugins=[mine.py]", "model.backbone=small", "model.args.gap=2"),
    "columns": ("pnn",),
    "map after the backbone": ("plugins=[mine.py]", "objective.name=projected"),
    "whitened": (*VIT, "model.args.patch_size=4", "adapt"),
    "whitened sequence": ("plugins=[mine.py]", "model.backbone=small", "model.args.gap=2", "adapt"),
}
REPLACED = ("columns", "map after the backbone")
# Each case takes every second of these, and the next case takes the others.
PREPARING = (
    *("data.max_side=9", "data.size=20", "views.interpolation=bicubic", "eval.crop=0.6"),
    *("views.mean=[0.1,0.6,0.3]", "views.std=[0.9,0.2,0.4]", "data.bands=[2,0,1]", "data.range=[300,3000]"),
)


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    """Six classes of 12-bit colour images, on which `data.range` and the dataset's white both act."""
    imagecodecs = pytest.importorskip("imagecodecs")
    root = write_classes(tmp_path_factory.mktemp("scans"), splits=[("train", 3), ("test", 1)])
    for path in root.rglob("*.png"):
        path.write_bytes(imagecodecs.png_encode(np.asarray(Image.open(path)).astype(np.uint16) * 16))
    return root


def features_of(encoder, paths):
    return encoder(encoder.preprocess(paths)).numpy()


def start_from(source, tiny, *words):
    """Return the features that a run which names only its starting weights scores before its first step."""
    keys = [f"data.root={tiny.root}", "data.tasks=3", "data.loader=direct", "train.device=cpu", "train.stop_after=0"]
    keys += ["stream.batch=4", f"run_dir=from-{source}"]
    with scored_features() as found:
        train(ucl_dist.load_config("folder_split", *keys, f"model.weights={source}", *words))
    return found[0]


@pytest.mark.parametrize("name", NETWORKS)
def test_every_way_out_gives_the_features_that_were_scored(name, scans, tmp_path, messages):
    pytest.importorskip("timm")
    Path("mine.py").write_text(PLUGIN)
    number = list(NETWORKS).index(name)
    preparing = np.random.default_rng(number // 2).permutation(PREPARING)[number % 2 :: 2].tolist()
    tiny = Tiny(scans, tmp_path)
    with scored_features() as found, always("trained"):
        tiny.train(*SHORT, *NETWORKS[name], *preparing)
    scored = found[-1]
    paths = sorted(scans.glob("test/*/*.png"))
    plugins = [Path("mine.py")]

    out = export(Path("run"), out=Path("shipped"), embeddings=True, overrides=["train.device=cpu"], plugins=plugins)
    exported = np.load(out / "embeddings.npz")
    embedded = np.load(ucl_dist.embed("run", scans / "test", "all.npz", "train.device=cpu", plugins=plugins))
    encoders = {source: ucl_dist.load_encoder(source, plugins=plugins) for source in ("run", "shipped")}
    ways = {"export --embeddings": exported["test_features"], "embed": embedded["features"]}
    ways.update((f"load_encoder({source})", features_of(encoder, paths)) for source, encoder in encoders.items())
    if name not in (*REPLACED, "plug-in", "whitened sequence"):
        script = runpy.run_path("shipped/load.py")
        ways["load.py"] = script["load_model"]()(torch.stack([*map(script["preprocess"], paths)])).detach().numpy()
    if name not in REPLACED:
        ways.update((f"model.weights={s}", start_from(s, tiny, "plugins=[mine.py]")) for s in encoders)
        assert "other features" not in messages.text
    for way, features in ways.items():
        np.testing.assert_allclose(features, scored, rtol=0, atol=1e-3 * np.ptp(scored, axis=0).max(), err_msg=way)

    stamps = {str(exported["checksum"]), str(embedded["checksum"]), *(one.checksum for one in encoders.values())}
    assert stamps == {json.loads((out / "preprocessing.json").read_text())["checksum"]}


def test_preprocess_takes_bytes_arrays_and_pillow_images_as_it_takes_their_file(scans, tmp_path):
    Tiny(scans, tmp_path).train(*SHORT, "train.stop_after=0")
    preprocess = ucl_dist.load_encoder("run", "untrained").preprocess
    colours = picture(0, 9, 14)
    files = {"colour.png": colours, "gray.png": colours[..., 0], "deep.tif": colours.astype(np.uint16) * 16}
    files["alpha.png"] = np.dstack([colours, colours[..., :1]])
    for name, values in files.items():
        tifffile.imwrite(name, values) if name.endswith("tif") else Image.fromarray(values).save(name)
        content = Path(name).read_bytes()
        for image in (content, bytearray(content), values, Image.open(name)):
            assert preprocess(image).equal(preprocess(name)), (name, type(image))
    assert preprocess(np.stack([colours, colours])).equal(preprocess(["colour.png", colours]))
    torch.testing.assert_close(preprocess(colours / 255), preprocess(colours))
    for wrong, words in ((colours.transpose(2, 0, 1), "its shape is"), (b"text", "bytes object"), ([3], "no path")):
        with pytest.raises(UserError, match=words):
            preprocess(wrong)


def test_a_start_that_cannot_give_the_saved_features_says_how_it_differs(tiny, messages):
    pytest.importorskip("timm")
    tiny.train(*SHORT, *VIT, "model.args.patch_size=7")
    start_from("run", tiny, *DINO, "eval.crop=0.5", "model.args.dynamic_img_pad=true")
    assert "eval.crop: 0.875 there, 0.5 now" in messages.text
    assert "model.args.dynamic_img_pad: False there, True now" in messages.text


def test_a_vit_that_cropped_to_whole_patches_goes_on_cropping_beside_smaller_views(tiny, messages):
    pytest.importorskip("timm")
    with scored_features() as found:
        tiny.train(*SHORT, *VIT, "model.args.patch_size=7", "eval.test_per_class=null")
    np.testing.assert_allclose(start_from("run", tiny, *DINO), found[-1], rtol=0, atol=1e-5)
    assert "other features" not in messages.text
    paths = sorted(tiny.root.glob("test/*/*.png"))
    script = runpy.run_path(str(export(Path("from-run"), "untrained") / "load.py"))
    features = script["load_model"]()(torch.stack([*map(script["preprocess"], paths)])).detach()
    np.testing.assert_allclose(features, features_of(ucl_dist.load_encoder("run"), paths), rtol=0, atol=1e-4)


def test_a_start_keeps_its_encoders_white_for_darker_images(scans, tmp_path, messages):
    imagecodecs = pytest.importorskip("imagecodecs")
    Tiny(scans, tmp_path).train(*SHORT)
    dark = write_classes(tmp_path / "dark", splits=[("train", 3), ("test", 1)])
    for path in dark.rglob("*.png"):  # which would pass for 10 bits
        path.write_bytes(imagecodecs.png_encode(np.asarray(Image.open(path)).astype(np.uint16) * 3))
    expected = features_of(ucl_dist.load_encoder("run"), sorted(dark.glob("test/*/*.png")))
    np.testing.assert_allclose(start_from("run", Tiny(dark, tmp_path)), expected, rtol=0, atol=1e-5)
    assert "other features" not in messages.text
    shutil.rmtree("run")
    assert ucl_dist.load_config("from-run/config.yaml").data.least_white == 4095


def test_a_built_in_backbone_never_stands_in_for_a_plug_ins_of_its_name(tiny, messages):
    Path("mine.py").write_text(
        "from ucl_dist.models.resnet import ResNet\n"
        "BACKBONES = {'resnet18': lambda spec: ResNet(spec.model_copy(update={'activation': 'mish'}))}"
    )
    with scored_features() as found:
        run = tiny.train(*SHORT, "plugins=[mine.py]")
    weights, header = checkpoints.read(run.encoder("task-001"))
    checkpoints.write_encoder(run.encoder("task-001"), weights, {"steps": header["steps"], "replaced": False})
    for task in (2, 1):  # the second has no description, as in an earlier format
        with pytest.raises(UserError, match="plug-in's backbone, resnet18"):
            ucl_dist.load_encoder("run", task)
        encoder = ucl_dist.load_encoder("run", task, ["mine.py"])
        features = features_of(encoder, sorted(tiny.root.glob("test/*/*.png")))
        np.testing.assert_allclose(features, found[task + 1], atol=1e-5)
    start_from("run", tiny)
    assert "the backbone is a plug-in's in only one of the two" in messages.text


def test_a_vit_that_never_pads_brings_no_arguments_that_would_rename_a_run(tiny):
    pytest.importorskip("timm")
    tiny.train(*SHORT, *VIT, "model.args.patch_size=4", *DINO)
    assert ucl_dist.load_config("folder_seq", "model.weights=run").model.args.keys() == {
        "embed_dim",
        "depth",
        "patch_size",
    }


def test_the_checksum_changes_with_the_weights_and_with_the_preprocessing(tiny):
    run = tiny.train(*SHORT)

    def stamp(*keys, task="last"):
        return str(np.load(ucl_dist.embed("run", tiny.root / "test/a", "out.npz", *keys, task=task))["checksum"])

    stamps = [stamp(), stamp(task=0), stamp("eval.crop=0.5"), stamp("data.size=24"), stamp("data.bands=[0]")]
    assert len(set(stamps)) == 5
    assert stamp("eval.batch=1") == stamps[0]
    tiny.train(*SHORT, "eval.crop=0.5")  # the run is now scored with this crop
    assert ucl_dist.load_encoder("run").checksum == stamps[2]

    file = run.encoder("task-002")
    file.write_bytes(file.read_bytes().replace(b"0.4914", b"0.4915"))
    with pytest.raises(UserError, match="checksum"):
        ucl_dist.load_encoder("run")


def test_a_vit_takes_another_size_as_timm_resizes_it_and_a_mixer_refuses(tiny):
    timm = pytest.importorskip("timm")
    tiny.train(*SHORT, *VIT, "model.args.patch_size=4")
    paths = sorted(tiny.root.glob("test/*/*.png"))
    arguments = {"num_classes": 0, "embed_dim": 6, "depth": 1, "patch_size": 4, "img_size": 16}
    oracle = timm.create_model("vit_tiny_patch16_224", **arguments).eval().requires_grad_(False)
    oracle.load_state_dict(ucl_dist.load_encoder("run").backbone.state_dict())
    oracle.set_input_size((24, 24))
    assert main(["export", "run", "--out", "larger", "data.size=24"]) == 0
    script = runpy.run_path("larger/load.py")
    pixels = torch.stack([*map(script["preprocess"], paths)])
    torch.testing.assert_close(script["load_model"]()(pixels), oracle(pixels))
    embedded = np.load(ucl_dist.embed("run", tiny.root / "test", "out.npz", "data.size=24", "train.device=cpu"))
    np.testing.assert_allclose(embedded["features"], oracle(pixels), atol=1e-4)
    assert rescore("run", overrides=["data.size=24"])["settings"]["data.size"] == 24

    tiny.train(
        *SHORT,
        "model.backbone=timm/mixer_s32_224",
        "model.args.mlp_ratio=0.02",
        "data.size=32",
        "train.stop_after=0",
        name="mixer",
    )
    with pytest.raises(UserError, match="trained on images of 32 px, and cannot take 64"):
        ucl_dist.embed("mixer", tiny.root / "test", "out.npz", "data.size=64", task="untrained")


def test_the_onnx_file_pads_and_maps_as_training_did_and_has_a_stamp_and_no_local_paths(tiny):
    onnx, onnxruntime, _ = (pytest.importorskip(name) for name in ("onnx", "onnxruntime", "timm"))
    with scored_features() as found, always("map"):
        tiny.train(*SHORT, *NETWORKS["vit that pads"], "model.whitening=true", "update.enabled=true")
    assert main(["export", "run", "--onnx", "--out", "shipped"]) == 0
    encoder = ucl_dist.load_encoder("run")
    session = onnxruntime.InferenceSession("shipped/backbone.onnx")
    pixels = encoder.preprocess(sorted(tiny.root.glob("test/*/*.png"))).contiguous().numpy()
    np.testing.assert_allclose(session.run(None, {"pixels": pixels})[0], found[-1], atol=1e-4)
    assert session.get_modelmeta().custom_metadata_map["checksum"] == encoder.checksum
    assert [(one.domain, one.version) for one in onnx.load("shipped/backbone.onnx").opset_import] == [("", 18)]
    assert b".py" not in Path("shipped/backbone.onnx").read_bytes()


@pytest.mark.parametrize("reading", ["data.max_side=8", "data.bands=[1]"])
@pytest.mark.parametrize("source", ["parent", "shipped"])
def test_what_the_starting_weights_were_trained_on_is_not_scored_however_it_is_read(tmp_path, source, reading):
    tiny = Tiny(write_classes(tmp_path / "set", "abc", [("train", 10)]) / "train", tmp_path)
    assert tiny.train("stream.repeats=1", name="parent").results()["images"]["test"] == 6
    assert main(["export", "parent", "--out", "shipped"]) == 0
    keys = [f"model.weights={source}", "data.hold_out=0.9", "data.shards=other", "stream.repeats=1", reading]
    images = tiny.train(*keys).results()["images"]
    assert (images["test"], images["left_out"]) == (6, 21)


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in Path(folder).iterdir()}


def test_an_export_that_fails_leaves_the_earlier_one_as_it_was(tiny, monkeypatch):
    tiny.train(*SHORT)
    assert main(["export", "run", "--task", "0", "--out", "shipped", "--embeddings"]) == 0
    before = contents("shipped")

    def full_disk(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "savez", full_disk)  # the last file, after the weights
    assert main(["export", "run", "--out", "shipped", "--embeddings"]) == 1
    assert contents("shipped") == before


def test_an_export_that_is_killed_at_any_rename_is_whole_or_refused_and_the_next_one_mends_it(tiny, monkeypatch):
    tiny.train(*SHORT)
    weights = {}
    for task in ("0", "2"):
        assert main(["export", "run", "--task", task, "--out", f"whole-{task}"]) == 0
        script = runpy.run_path(f"whole-{task}/load.py")
        weights[script["STEPS"]["checksum"]] = script["load_model"]().conv1.weight
    shutil.copytree("whole-0", "shipped")
    replace = Path.replace
    states = []

    def copy_and_replace(path, target):
        states.append(shutil.copytree("shipped", f"killed-{len(states)}"))
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_and_replace)
        assert main(["export", "run", "--out", "shipped"]) == 0
    refused = 0
    for state in states:
        assert ucl_dist.load_encoder(state).checksum in weights
        script = runpy.run_path(f"{state}/load.py")
        try:
            assert script["load_model"]().conv1.weight.equal(weights[script["STEPS"]["checksum"]])
        except RuntimeError:
            refused += 1
        assert main(["export", "run", "--out", state]) == 0
        assert contents(state) == contents("whole-2")
    assert (len(states), refused) == (8, 3)


def test_what_a_killed_writer_left_is_removed_by_the_next(tiny):
    run = tiny.train(*SHORT, "train.stop_after=1")
    left = [aside(path) for path in (run.memory_pixels, run.encoder("task-001"), Path("out.npz"))]
    of_another_file = aside(Path("other.npz"))
    for path in (*left, of_another_file):
        path.write_bytes(picture(0).tobytes())
    tiny.train(*SHORT)
    ucl_dist.embed("run", tiny.root / "test/a", "out.npz")
    assert [path for path in (*left, of_another_file) if path.exists()] == [of_another_file]


def test_an_exports_hashes_count_only_beside_its_own_weights(tiny, messages):
    tiny.train(*SHORT)
    export(Path("run"), out=Path("shipped"))
    np.save("shipped/trained_on.npy", np.zeros(3, np.uint64))
    start_from("shipped", tiny)
    assert "has no trained_on.npy of its own" in messages.text
    with pytest.raises(UserError, match="is an export, which holds one encoder"):
        ucl_dist.load_encoder("shipped", task=0)
