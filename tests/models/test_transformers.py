"""Models as transformers saves them. The library itself is the oracle."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import ucl_dist
from tests.images import picture
from tests.tiny import PRECISE, assert_same_run
from ucl_dist.cli import main
from ucl_dist.engine.dry_run import DryRun
from ucl_dist.engine.learner import Learner
from ucl_dist.engine.ranks import Ranks
from ucl_dist.experiments.registry import Registry
from ucl_dist.runtime.errors import UserError
from ucl_dist.workflows.assembly import Assembly
from ucl_dist.workflows.export import export

T = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("without_reports")

TEXT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
DINO = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 24, "patch_size": 4}
VIT = {**DINO, "intermediate_size": 8}
RESNET = {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1], "layer_type": "basic"}
WORDS = {**TEXT, "vocab_size": 4, "bos_token_id": 1, "eos_token_id": 2}
ONE_PLAIN = {"num_hidden_layers": 1, "use_swiglu_ffn": False}
ANY_SIZE = {"interpolate_pos_encoding": True}
SHORT = ("folder_split", "stream.epochs=1", "stream.per_task=5", "data.tasks=2")


def first_token(outputs):
    return outputs.last_hidden_state[:, 0]


# Each is a class, its config, and how its owner's documentation takes features from it.
MODELS = {
    "vit": ("ViTForImageClassification", VIT, lambda m, x: first_token(m.base_model(x, **ANY_SIZE))),
    "dinov2": ("Dinov2Model", {**DINO, "use_swiglu_ffn": True}, lambda m, x: m(x).pooler_output),
    "dinov3": ("DINOv3ViTModel", {**VIT, "num_register_tokens": 2}, lambda m, x: m(x).pooler_output),
    "resnet": ("ResNetForImageClassification", RESNET, lambda m, x: m.base_model(x).pooler_output.flatten(1)),
    "clip": (
        "CLIPModel",
        {"vision_config": VIT, "text_config": WORDS, "projection_dim": 6},
        lambda m, x: m.get_image_features(x, **ANY_SIZE).pooler_output,
    ),
    "clip tower": ("CLIPVisionModel", VIT, lambda m, x: m(x, **ANY_SIZE).pooler_output),
    "siglip": (
        "SiglipModel",
        {"vision_config": VIT, "text_config": WORDS},
        lambda m, x: m.get_image_features(x, **ANY_SIZE).pooler_output,
    ),
    "mae": ("ViTMAEModel", {**VIT, "mask_ratio": 0.0}, lambda m, x: first_token(m(x, **ANY_SIZE))),
    "convnext": (
        "ConvNextModel",
        {"num_stages": 2, "hidden_sizes": [4, 8], "depths": [1, 1]},
        lambda m, x: m(x).pooler_output,
    ),
}
PIXELS = torch.randn(3, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def saved(name, arguments=None, **options):
    """Write a model in which every weight matters to the folder `model`."""
    kind, usual, _ = MODELS[name]
    torch.manual_seed(0)
    model = getattr(T, kind)(getattr(T, kind).config_class(**{**usual, **(arguments or {})})).eval()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor += 0.2 * torch.randn_like(tensor)
    model.save_pretrained("model", **options)
    return model


def started(config):
    return Learner(config, Registry(), 6, 3).backbone.eval()


def assert_close(one, other):
    torch.testing.assert_close(one, other, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_a_folder_trains_and_goes_back_to_the_library_without_the_original(tiny, name):
    features = MODELS[name][2]
    model = saved(name, max_shard_size="4KB")
    assert Path("model/model.safetensors.index.json").exists()
    tiny.train(*SHORT, "simsiam", "optimizer.lr=1e-3", "model.backbone=model", "train.stop_after=1")
    shutil.rmtree("model")
    assert main(["train", "-c", "run/config.yaml"]) == 0
    assert_close(ucl_dist.load_encoder("run", "untrained")(PIXELS), features(model, PIXELS))

    trained = ucl_dist.load_encoder("run")(PIXELS)
    assert not torch.allclose(trained, features(model, PIXELS), rtol=1e-4, atol=1e-4)
    out = export(Path("run"), out=Path("shipped"))
    assert load_file(out / "backbone.safetensors").keys() == load_file(out / "model.safetensors").keys()
    [kind] = json.loads((out / "config.json").read_text())["architectures"]
    loaded, report = getattr(T, kind).from_pretrained(out, output_loading_info=True)
    assert not report["unexpected_keys"]
    outputs = loaded(PIXELS)  # at the run's size, which is not the original's
    pooled = outputs.get("image_embeds", outputs.get("pooler_output"))
    theirs = first_token(outputs) if name in ("vit", "mae") else pooled
    assert_close(theirs.flatten(1), trained)
    assert_close(runpy.run_path("shipped/load.py")["load_model"]()(PIXELS), trained)
    assert_close(started(tiny.config("model.backbone=shipped", name=None))(PIXELS), trained)


@pytest.mark.parametrize("name", ["vit", "resnet"])
def test_an_adapted_model_ships_with_its_map_in_load_py_and_in_onnx(tiny, name, messages):
    pytest.importorskip("onnxscript")
    saved(name)
    tiny.train(*SHORT, "model.backbone=model", "model.trained_blocks=1")
    export(Path("run"), out=Path("shipped"), with_onnx=name == "vit")
    assert "before the linear map" in messages.text
    assert_close(runpy.run_path("shipped/load.py")["load_model"]()(PIXELS), ucl_dist.load_encoder("run")(PIXELS))


@pytest.mark.parametrize("name", ["vit", "dinov3", "resnet", "clip"])
def test_a_step_runs_on_shapes_alone_and_leaves_the_network_usable(tiny, name):
    model = saved(name)
    sizes = ["views.groups.local.size=12", "views.groups.least.first=3", "views.groups.least.size=8"]
    config = tiny.config("dino", *sizes, "objective.prototypes=4", "model.backbone=model")
    manifest = Assembly(config, Ranks(config.train)).prepared.manifest
    assert DryRun(config, Registry(), manifest, "cpu", "fp32").step_cost(1, None).flops > 0
    pixels = PIXELS[..., :12, :12]
    np.testing.assert_allclose(started(config)(pixels).detach(), MODELS[name][2](model, pixels).detach(), atol=1e-4)


@pytest.mark.xdist_group("pool")
@pytest.mark.parametrize(("name", "keys"), [("resnet", []), ("dinov3", ["model.args.drop_path_rate=0.3"])])
def test_batch_norm_and_stochastic_depth_are_the_same_on_three_ranks(tiny, pool, name, keys):
    saved(name)
    words = [*SHORT, "simsiam", f"model.backbone={Path('model').absolute()}", *keys, *PRECISE]
    assert_same_run(tiny.train(*words), tiny.train(*words, name="three", on=pool(3)), exact=False)


def test_a_folders_dropout_is_off_unless_an_argument_asks_for_it(tiny):
    saved("dinov2", {"hidden_dropout_prob": 0.5, "attention_probs_dropout_prob": 0.5, "drop_path_rate": 0.5})
    for keys in [], ["model.args.hidden_dropout_prob=0.1"], ["model.args.drop_path_rate=0.1"]:
        assert Learner(tiny.config("model.backbone=model", *keys), Registry(), 6, 3).has_dropout == bool(keys)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("ViTImageProcessor", {"size": {"height": 48, "width": 48}, "image_mean": [0.1, 0.2, 0.3]}),
        ("ViTImageProcessor", {"size": {"height": 48, "width": 48}, "do_normalize": False, "rescale_factor": 1 / 100}),
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 48}, "crop_pct": 0.75}),
        ("CLIPImageProcessor", {"size": {"shortest_edge": 64}, "crop_size": {"height": 48, "width": 48}}),
    ],
)
def test_a_file_becomes_the_pixels_that_the_folders_and_the_exports_processors_give(tiny, kind, options):
    saved("vit")
    processor = getattr(T, kind)(**options)
    processor.save_pretrained("model")
    keys = [f"data.root={tiny.root}", "data.tasks=2", "data.loader=direct", "train.device=cpu", "run_dir=run"]
    ucl_dist.train(ucl_dist.load_config("folder_split", *keys, "model.weights=model", "train.stop_after=0"))
    image = Image.fromarray(np.asarray(picture(1))).resize((4, 4)).resize((128, 128), Image.Resampling.BICUBIC)
    ours = ucl_dist.load_encoder("run", "untrained").preprocess(image)
    exported = T.AutoImageProcessor.from_pretrained(export(Path("run"), "untrained"))
    for one in processor, exported:
        torch.testing.assert_close(ours, one(image, return_tensors="pt").pixel_values, rtol=0, atol=0.03)


def test_the_models_own_names_load_from_a_training_checkpoint_and_pickles_run_no_code(tiny):
    class Trap:
        def __reduce__(self):
            return eval, ("open('sprung', 'w')",)

    model = saved("vit")
    expected = MODELS["vit"][2](model, PIXELS)
    Path("model/model.safetensors").unlink()
    torch.save({**model.state_dict(), "trap": Trap()}, "model/pytorch_model.bin")
    assert_close(started(tiny.config("model.backbone=model"))(PIXELS), expected)
    assert not Path("sprung").exists()
    blank = tiny.config("model.backbone=model", "model.pretrained=false")
    assert not blank.model.is_pretrained
    assert started(blank)(PIXELS).shape == expected.shape


@pytest.mark.parametrize(
    ("change", "keys", "message"),
    [
        ({"auto_map": {"AutoModel": "code.Model"}}, [], "runs no such code"),
        ({"model_type": "unheard_of"}, [], "runs no such code"),
        ({"model_type": "bert"}, [], "no image encoder"),
        ({"hidden_size": "wide"}, [], "hidden_size"),
        ({"num_hidden_layers": 1}, [], r"Not in the backbone: encoder\.layer\.1"),
        ({"num_hidden_layers": 3}, [], r"Missing: encoder\.layer\.2"),
        ({}, ["model.args.attn_implementation=someone/kernel"], "Unknown key"),
        ({}, ["model.args.attention_probs_dropout_prob=0.1"], "fused attention"),
        ({}, ["model.backbone=resnet18", "model.weights=model"], "vit model of transformers'.*model.backbone=/"),
        ({}, ["model.backbone=."], "its network is unknown"),
        ({}, ["model.backbone=model/model.safetensors"], "goes in model.weights"),
    ],
)
def test_what_cannot_be_followed_is_refused(tiny, change, keys, message):
    saved("vit")
    record = Path("model/config.json")
    record.write_text(json.dumps({**json.loads(record.read_text()), **change}))
    with pytest.raises(UserError, match=message):
        started(tiny.config("model.backbone=model", *keys))


def test_a_config_cannot_name_an_attention_kernel_to_download(tiny):
    saved("vit")
    record = Path("model/config.json")
    kernels = dict.fromkeys(["attn_implementation", "_attn_implementation", "_attn_implementation_internal"], "a/b")
    record.write_text(json.dumps({**json.loads(record.read_text()), **kernels}))
    assert started(tiny.config("model.backbone=model")).model.config._attn_implementation == "sdpa"


def test_every_shard_counts(tiny):
    saved("vit", max_shard_size="4KB")
    before = tiny.config("model.backbone=model").model.weights_checksum
    last = max(Path("model").glob("*.safetensors"))
    last.write_bytes(last.read_bytes()[:-1] + b"\1")
    assert tiny.config("model.backbone=model").model.weights_checksum != before
    last.unlink()
    with pytest.raises(UserError, match=f"not beside it: {last.name}"):
        tiny.config("model.backbone=model")


def test_dinov2_in_timms_network_is_exported_for_transformers_too(tiny):
    pytest.importorskip("timm")
    saved("dinov2", {"hidden_size": 384, "num_attention_heads": 6, "patch_size": 14, "image_size": 56, **ONE_PLAIN})
    words = ["model.backbone=facebook/dinov2-small", "model.args.depth=1", "model.weights=model", "data.size=30"]
    tiny.train(*SHORT, "simsiam", *words, "train.stop_after=0")
    pixels = torch.randn(2, 3, 30, 30)
    ours = ucl_dist.load_encoder("run", "untrained")(pixels)
    for folder in "model", export(Path("run"), "untrained"):
        torch.testing.assert_close(T.AutoModel.from_pretrained(folder)(pixels).pooler_output, ours, rtol=0, atol=1e-3)


def test_a_name_on_the_hub_gives_the_published_features(tiny):
    try:
        model = T.AutoModel.from_pretrained("microsoft/resnet-50")
    except OSError as error:
        pytest.skip(f"needs microsoft/resnet-50 from the model hub: {error}")
    config = ucl_dist.load_config("folder_seq", "model.backbone=microsoft/resnet-50")
    assert (config.data.size, config.eval.crop, config.views.interpolation) == (224, 0.875, "bicubic")
    with torch.no_grad():
        features = started(tiny.config("model.backbone=microsoft/resnet-50"))(PIXELS)
        assert_close(features, model(PIXELS).pooler_output.flatten(1))
