"""The preprocessing that transformers, timm and OpenCLIP record with weights, as config keys."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ucl_dist.config.text import Tree
from ucl_dist.models.description import Preprocessing
from ucl_dist.models.weight_files import record_beside
from ucl_dist.runtime.errors import UserError, listing
from ucl_dist.runtime.storage import write_json

PREPROCESSOR = "preprocessor_config.json"
# Each file that may hold a record, and the section in which it does. An empty name stands for the whole file.
RECORDS = (
    ("preprocessing.json", ""),  # of an export of format 1
    ("processor_config.json", "image_processor"),
    (PREPROCESSOR, ""),
    ("config.json", "pretrained_cfg"),  # timm's
    ("config.json", ""),
    ("open_clip_config.json", "preprocess_cfg"),
)
RESAMPLING = {"bilinear": 2, "bicubic": 3}  # Pillow's numbers
UNSUPPORTED = ("do_flip_channel_order", "rescale_offset", "include_top")
UNCROPPED = 384  # the size from which ConvNeXt's processor ignores its `crop_pct`


def recorded_keys(file: Path, processor: dict[str, Any] | None = None) -> Tree:
    """Return what a file of weights or its folder records. `processor` is transformers' own reading of that."""
    records = [processor or {}, _metadata(file)]
    for name, section in RECORDS:
        record = record_beside(file, name)
        records.append(record.get(section, {}) if section else record)
    tower = record_beside(file, "open_clip_config.json").get("model_cfg", {}).get("vision_cfg", {})
    try:
        for record in records:
            if normalisation := _normalisation_keys(record, file):
                size = {"input_size": tower["image_size"]} if "image_size" in tower else {}
                return {**normalisation, **framing_keys({**size, **record})}
    except (TypeError, ValueError, AttributeError, KeyError, ZeroDivisionError) as error:
        raise UserError(f"The preprocessing that is recorded beside {file} cannot be read: {error!r}") from error
    return {}


def _normalisation_keys(record: dict[str, Any], file: Path) -> Tree:
    steps = [name for name in UNSUPPORTED if record.get(name)]
    if steps:
        raise UserError(f"The preprocessing of {file} has steps that ucl-dist lacks: {listing(steps)}.")
    mean, std = (record.get(name, record.get(f"image_{name}")) for name in ("mean", "std"))
    if record.get("do_normalize") is False:
        mean, std = 0, 1
    if mean is None or std is None:
        return {}
    white = round(255 * record.get("rescale_factor", 1 / 255), 6) if record.get("do_rescale", True) else 255
    channels = [value if isinstance(value, list | tuple) else [value] * 3 for value in (mean, std)]
    mean, std = ([float(one) / white for one in values] for values in channels)
    return {"views.mean": mean, "views.std": std}


def framing_keys(record: dict[str, Any]) -> Tree:
    """Return the size, the crop and the interpolation, as far as the record has them."""
    if "max_side" in record:
        return {"data.size": record["size"], "eval.crop": record["crop"]}
    keys: Tree = {}
    size = _side(record.get("input_size") or record.get("size"))
    if record.get("do_center_crop") and record.get("crop_size"):
        cropped = _side(record["crop_size"])
        keys = {"data.size": cropped, "eval.crop": min(1, cropped / (size or cropped))}
    elif size:
        is_cropped = "input_size" in record or size < UNCROPPED
        keys = {"data.size": size, "eval.crop": min(1, (is_cropped and record.get("crop_pct")) or 1)}
    for name, number in RESAMPLING.items():
        if record.get("interpolation") == name or record.get("resample") == number:
            keys["views.interpolation"] = name
    return keys


def _side(size: Any) -> int:
    """Return the shorter side of a size that is a number, a shape or a mapping, or 0 if there is none."""
    if isinstance(size, dict):
        size = [size[name] for name in ("shortest_edge", "height", "width") if size.get(name)]
    return int(min(size[-2:], default=0) if isinstance(size, list | tuple) else size or 0)


def _metadata(path: Path) -> dict[str, Any]:
    if path.suffix != ".safetensors" or not path.is_file():
        return {}
    try:
        with safe_open(path, "numpy") as file:
            texts = file.metadata() or {}
    except SafetensorError:  # reading the tensors will say what the file is
        return {}
    return {name: texts[name].strip("[]()").split(",") for name in ("mean", "std") if name in texts}


def write_preprocessor(folder: Path, steps: Preprocessing) -> None:
    """Write the steps for transformers' `AutoImageProcessor`. BiT's is its plain resize and central crop."""
    record = {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": round(steps.size / steps.crop)},
        "resample": RESAMPLING[steps.interpolation],
        "do_center_crop": True,
        "crop_size": {"height": steps.size, "width": steps.size},
        "image_mean": steps.mean,
        "image_std": steps.std,
    }
    write_json(folder / PREPROCESSOR, record)
