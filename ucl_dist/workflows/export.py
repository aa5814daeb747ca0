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
from ucl_dist.data.shards.build import without_skipped
from ucl_dist.data.sources import decode
from ucl_dist.data.sources.layouts import read_catalog
from ucl_dist.engine import checkpoints
from ucl_dist.experiments.registry import Registry
from ucl_dist.experiments.runs import Run, target_name
from ucl_dist.models.backbones import structure
from ucl_dist.runtime.storage import replacing, write_json, write_text
from ucl_dist.workflows.saved import Opened, encoder_name, load_backbone, note_revisions, opened, stored_config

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
    config = stored_config(run, on, overrides, plugins)
    name = encoder_name(run, task)
    backbone = load_backbone(run, name, plugins)
    out = out or run.path / "export" / name
    note_revisions(run)
    if embeddings:
        with opened(run, config, own_data=on is None) as data:
            file = out / (f"embeddings-{target_name(on)}.npz" if on else "embeddings.npz")
            _write_embeddings(data.placed(copy.deepcopy(backbone)), data, file)
    if int(os.environ.get("RANK", 0)) == 0:
        _write_backbone(backbone, config, Registry(plugins), out)
    log.info("Wrote %s", out)
    return out


def _write_backbone(backbone: nn.Module, config: Config, registry: Registry, out: Path) -> None:
    weights = {
        key: (value.float() if value.is_floating_point() else value).contiguous()
        for key, value in backbone.state_dict().items()
    }
    checkpoints.write(out / "backbone.safetensors", safetensors.torch.save(weights))
    steps = {"max_side": config.data.max_side, "crop": config.eval.crop, "size": config.data.size}
    views = config.views.model_dump(mode="json", include={"interpolation", "mean", "std"})
    write_json(out / "preprocessing.json", {"format": FORMAT, **steps, **views})
    lines = _source(backbone, config, registry)
    if lines:
        write_text(
            out / "load.py", SNIPPET.format(decoding=decode.source(), build="\n".join(f"    {line}" for line in lines))
        )
    else:
        (out / "load.py").unlink(missing_ok=True)
        log.warning("Neither torchvision nor timm has this network, so there is no load.py. Use ucl_dist.load_encoder.")


def _source(backbone: nn.Module, config: Config, registry: Registry) -> list[str]:
    """Lines that build this network without ucl-dist, if there are any."""
    kind = registry.backbone(config.model)
    spec = config.model.model_copy(update={"pretrained": False})
    if kind.source is None or structure(kind.build(spec)) != structure(backbone):
        return []
    return kind.source(spec)


def _write_embeddings(backbone: nn.Module, data: Opened, path: Path) -> None:
    """Of the bank, as `train`, and of the test images, with labels and, for image files, paths."""
    samples = data.samples
    encoding = data.encoding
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
