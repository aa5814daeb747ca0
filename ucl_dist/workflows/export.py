"""`ucl-dist export`: a backbone that loads without this package, and a dataset's embeddings."""

import copy
import inspect
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ucl_dist.data.sources import decode
from ucl_dist.data.sources.layouts import read_catalog
from ucl_dist.engine import checkpoints
from ucl_dist.engine.learner import place
from ucl_dist.experiments.encoder_files import SCRIPT, TRAINED_ON, WEIGHTS
from ucl_dist.experiments.registry import Registry
from ucl_dist.experiments.runs import Run, target_of
from ucl_dist.models.description import Description, white_of
from ucl_dist.runtime.storage import digest, file_digest, replacing, write_text
from ucl_dist.workflows import onnx
from ucl_dist.workflows.encoder import Encoder, load_from_run
from ucl_dist.workflows.export_folder import FIRST_LINE, replacing_export
from ucl_dist.workflows.stored_run import Opened, note_revisions, opened, stored_config, trained_hashes

log = logging.getLogger(__name__)

EMBEDDINGS_FORMAT = 2  # which adds `checksum`
SNIPPET = '''{first_line} an image file or a Pillow image."""

import json
from pathlib import Path

import torch
import torchvision
from safetensors import safe_open
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as F

HERE = Path(__file__).parent
STEPS = json.loads((HERE / "preprocessing.json").read_text())
CHECKSUM = "{checksum}"


def load_model():
{build}
    with safe_open(HERE / "backbone.safetensors", "pt") as file:
        if STEPS["checksum"] != CHECKSUM or CHECKSUM not in str(file.metadata()):
            raise RuntimeError("The files in this folder are of different encoders. Export it again.")
        state = {{name: file.get_tensor(name) for name in file.keys()}}
{map}    model.load_state_dict(state)
    return model.eval()


def preprocess(image):
    source = image if isinstance(image, Image.Image) else Path(image).read_bytes()
    pixels = decode(source, Reading(*(STEPS[name] for name in Reading._fields)))
    x = torch.tensor(pixels).permute(2, 0, 1) / 255
    x = F.center_crop(x, [max(1, round(STEPS["crop"] * min(x.shape[1:])))] * 2)
    x = F.resize(x, [STEPS["size"]] * 2, InterpolationMode(STEPS["interpolation"]), antialias=True)
    return F.normalize(x.clamp(0, 1), STEPS["mean"], STEPS["std"])


# The rest reads a file as training did.{decoding}'''

# For an encoder that ends with a map. The other `whitening.` tensors are the sums that the map was fitted from.
MAP = """\
    for name in ("mean", "matrix"):
        model.register_buffer(f"whitening_{name}", state[f"whitening.{name}"], persistent=False)
    model.register_forward_hook(lambda net, _, features: (features - net.whitening_mean) @ net.whitening_matrix)
    state = {name: tensor for name, tensor in state.items() if not name.startswith("whitening.")}
"""


def export(
    path: Path,
    task: str | int = "accepted",
    out: Path | None = None,
    embeddings: bool = False,
    on: str | None = None,
    overrides: Sequence[str] = (),
    plugins: Sequence[Path] = (),
    with_onnx: bool = False,
) -> Path:
    if with_onnx:
        onnx.check_installed()
    run = Run(path)
    config = stored_config(run, on, overrides, plugins)
    name = run.encoder_name(task)
    encoder = load_from_run(run, name, plugins, config)
    out = out or run.path / "export" / name
    note_revisions(run)
    arrays = {}
    if embeddings:
        with opened(run, config, own_data=on is None) as data:
            arrays = _embeddings(encoder, data)
    if on:  # the keys that say how to read those images are not the encoder's
        own = stored_config(run).data
        encoder = encoder.reading_with(**own.model_dump(include=set(decode.Reading._fields)))
    if int(os.environ.get("RANK", 0)) > 0:
        return out

    weights = encoder.exported_weights()
    description = encoder.description
    checksum = encoder.checksum
    source = {"run": run.path.resolve().name, "id": run.record()["id"], "task": name}
    record = {
        **description.preprocessing.model_dump(mode="json"),
        "network": description.network.config_keys(),
        "source": {**source, "sha256": checkpoints.checksum(weights)},
        "checksum": checksum,
    }
    header = {"description": description.model_dump(mode="json"), "checksum": checksum}
    hashes = trained_hashes(run)
    script = _script(description, checksum, Registry(plugins))
    with replacing_export(out, record) as stage:
        if hashes is not None:
            with replacing(stage / TRAINED_ON) as partial, partial.open("wb") as file:
                np.save(file, hashes)
            header["trained_on"] = file_digest(stage / TRAINED_ON)
        checkpoints.write_encoder(stage / WEIGHTS, weights, header)
        if script:
            write_text(stage / SCRIPT, script)
        if not description.methods:
            kind = Registry(plugins).backbone(description.network.model)
            kind.write_for_library(encoder.backbone, description, stage)
            if description.network.model.whitening and (stage / "config.json").exists():
                log.warning("from_pretrained gives the features before the linear map. %s applies it too.", SCRIPT)
        if with_onnx:
            checkpoints.write(stage / "backbone.onnx", onnx.as_onnx(encoder))
        if embeddings:
            with replacing(stage / _name(on)) as partial, partial.open("wb") as file:
                np.savez(file, allow_pickle=False, format=EMBEDDINGS_FORMAT, **arrays)
    if not script:
        log.warning("No library has this network, so there is no load.py. Use ucl_dist.load_encoder.")
    log.info("Wrote %s, from %s.", out, name)
    return out


def _name(on: str | None) -> str:
    """Of the embeddings. Two folders may have one name."""
    if on is None:
        return "embeddings.npz"
    target = Path(target_of(on))
    return f"embeddings-{target.name}{f'-{digest(str(target))[:6]}' if target.is_absolute() else ''}.npz"


def _script(description: Description, checksum: str, registry: Registry) -> str | None:
    """Return the text of a load.py that builds this encoder without ucl-dist, if a library has its network."""
    kind = registry.backbone(description.network.model)
    if kind.source is None or description.methods:
        return None
    build = "\n".join(f"    {line}" for line in kind.source(kind.spec_of(description.network)))
    decoding = inspect.getsource(decode).partition("\n")[2]
    map_ = MAP if description.network.model.whitening else ""
    return SNIPPET.format(first_line=FIRST_LINE, decoding=decoding, build=build, map=map_, checksum=checksum)


def _embeddings(encoder: Encoder, data: Opened) -> dict[str, Any]:
    """Embed the bank, as `train`, and the test images, with their labels and, for image files, their paths."""
    backbone = copy.deepcopy(encoder.backbone)
    place(backbone, data.encoding.ranks.device, data.encoding.ranks.dtype)
    white = white_of(data.prepared.manifest) or encoder.description.preprocessing.white
    checksum = encoder.reading_with(white=white).checksum
    samples = data.samples
    encoding = data.encoding
    splits = {"train": samples.bank, "test": samples.test}
    arrays = {f"{split}_features": encoding.embed(backbone, ids).cpu().numpy() for split, ids in splits.items()}
    arrays.update({f"{split}_labels": samples.labels[ids] for split, ids in splits.items()})
    past = data.prepared.past
    spec = past.before(encoding.config.data) if past else encoding.config.data
    if encoding.ranks.is_main and (past or spec.source.exists()):
        files = replace(data.prepared, catalog=read_catalog(spec))
        parts = [files.items(place) for place in range(files.past_parts, len(files.manifest.entries))]
        if all(isinstance(items, list) for items in parts):
            paths = np.array([str(item) for items in parts for item in items])
            first = len(samples.labels) - len(paths)
            arrays.update({f"{split}_paths": paths[ids - first] for split, ids in splits.items()})
    return {"classes": np.array(samples.classes), "checksum": checksum, **arrays}
