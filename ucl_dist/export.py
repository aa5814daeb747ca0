"""`ucl-dist export`: a backbone that loads without this package, and a dataset's embeddings."""

import copy
import logging
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
from torch import nn

from ucl_dist.config import Config
from ucl_dist.data import decode
from ucl_dist.data.build import without_skipped
from ucl_dist.data.layouts import read_catalog
from ucl_dist.engine import checkpoints
from ucl_dist.evaluation.saved import Opened, encoder_name, load_backbone, opened, stored_config
from ucl_dist.models.backbones import AUXILIARY, last_linear
from ucl_dist.runs import Run, target_name
from ucl_dist.storage import replacing, write_json, write_text

log = logging.getLogger(__name__)

FORMAT = 1
SNIPPET = '''"""`load_model()(preprocess(image)[None])` gives the features of a Pillow image."""

import json
from pathlib import Path

import numpy as np
import torch
import torchvision
from PIL import Image, ImageOps
from safetensors.torch import load_file
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as F

HERE = Path(__file__).parent
STEPS = json.loads((HERE / "preprocessing.json").read_text())


def load_model():
{build}
    model.load_state_dict(load_file(HERE / "backbone.safetensors"))
    return model.eval()


def preprocess(image):
    image = as_seen(image, STEPS["max_side"])
    x = F.center_crop(F.pil_to_tensor(image) / 255, [max(1, round(STEPS["crop"] * min(image.size)))] * 2)
    x = F.resize(x, [STEPS["size"]] * 2, InterpolationMode(STEPS["interpolation"]), antialias=True)
    return F.normalize(x.clamp(0, 1), STEPS["mean"], STEPS["std"])


{decoding}'''


def export(
    path: Path,
    task: str | int = "last",
    out: Path | None = None,
    embeddings: bool = False,
    on: str | None = None,
    overrides: Sequence[str] = (),
    plugins: Sequence[Path] = (),
) -> Path:
    run = Run(path)
    config, name = stored_config(run, on, overrides), encoder_name(run, task)
    backbone, out = load_backbone(run, name, plugins), out or run.path / "export" / name
    if embeddings:
        with opened(run, config, own_data=on is None) as data:
            file = out / (f"embeddings-{target_name(on)}.npz" if on else "embeddings.npz")
            _write_embeddings(data.placed(copy.deepcopy(backbone)), data, file)
    if int(os.environ.get("RANK", 0)) == 0:
        _write_backbone(backbone, config, out)
    log.info("Wrote %s", out)
    return out


def _write_backbone(backbone: nn.Module, config: Config, out: Path) -> None:
    weights = {
        key: (value.float() if value.is_floating_point() else value).contiguous()
        for key, value in backbone.state_dict().items()
    }
    checkpoints.write(out / "backbone.safetensors", safetensors.torch.save(weights))
    steps = {"max_side": config.data.max_side, "crop": config.eval.crop, "size": config.data.size}
    views = config.views.model_dump(mode="json", include={"interpolation", "mean", "std"})
    write_json(out / "preprocessing.json", {"format": FORMAT, **steps, **views})
    if lines := _construction(config):
        write_text(
            out / "load.py", SNIPPET.format(decoding=decode.source(), build="\n".join(f"    {line}" for line in lines))
        )
    else:
        (out / "load.py").unlink(missing_ok=True)
        log.warning("Neither torchvision nor timm has this network, so there is no load.py. Use ucl_dist.load_encoder.")


def _construction(config: Config) -> list[str]:
    """Source lines that build the network with torchvision or timm alone."""
    spec = config.model
    library, _, architecture = spec.backbone.partition("/")
    if library == "timm":
        return ["import timm", "", f"model = timm.create_model({architecture!r}, num_classes=0)"]
    if library == "torchvision":
        from torchvision.models import get_model

        net, lines = get_model(architecture), [f"model = torchvision.models.get_model({architecture!r})"]
        for name in AUXILIARY:
            if hasattr(net, name):
                setattr(net, name, None)
                lines.append(f"model.{name} = None")
        return lines + ([f"model.set_submodule({last!r}, torch.nn.Identity())"] if (last := last_linear(net)) else [])
    if spec.backbone != "resnet18" or "pnn" in config.strategies:
        return []
    lines = ["model = torchvision.models.resnet18()", "model.fc = torch.nn.Identity()"]
    kernel = "3, 1, 1" if spec.stem == "cifar" else "7, 2, 3"
    lines.append(f"model.conv1 = torch.nn.Conv2d(3, {spec.width}, {kernel}, bias=False)")
    if spec.stem == "cifar":
        lines.append("model.maxpool = torch.nn.Identity()")
    if (spec.width, spec.blocks) != (64, 2):
        lines.append(f"model.bn1, model.inplanes = torch.nn.BatchNorm2d({spec.width}), {spec.width}")
        lines.append("block = torchvision.models.resnet.BasicBlock")
        lines += [
            f"model.layer{i + 1} = model._make_layer(block, {spec.width << i}, {spec.blocks}, {2 if i else 1})"
            for i in range(4)
        ]
    return lines


def _write_embeddings(backbone: nn.Module, data: Opened, path: Path) -> None:
    """Of the bank, as `train`, and of the test images, with labels and, for image files, paths."""
    samples, encoding = data.samples, data.encoding
    splits = {"train": samples.bank, "test": samples.test}
    arrays = {f"{split}_features": encoding.embed(backbone, ids).cpu().numpy() for split, ids in splits.items()}
    if not encoding.ranks.is_main:
        return
    arrays.update({f"{split}_labels": samples.labels[ids] for split, ids in splits.items()})
    if encoding.config.data.source.is_dir():
        parts = read_catalog(encoding.config.data).parts
        if all(isinstance(part.items, list) for part in parts):
            kept = map(without_skipped, parts, data.prepared.manifest.entries)
            paths = np.array([item for part in kept for item in part.items])
            arrays.update({f"{split}_paths": paths[ids] for split, ids in splits.items()})
    with replacing(path) as partial, partial.open("wb") as file:
        np.savez(file, allow_pickle=False, format=FORMAT, classes=np.array(samples.classes), **arrays)
