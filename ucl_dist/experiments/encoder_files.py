"""A saved encoder as it is read from a run or an export: its description, its weights and its training images."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ucl_dist.config.validation import validated
from ucl_dist.data.sources.decode import DEEPEST
from ucl_dist.experiments import migrations
from ucl_dist.experiments.runs import Run
from ucl_dist.experiments.stored_keys import stored_stack
from ucl_dist.models.description import Description, white_of
from ucl_dist.runtime.storage import file_digest, read_json, read_text

if TYPE_CHECKING:
    from ucl_dist.experiments.registry import Registry
    from ucl_dist.models.weights import State

log = logging.getLogger(__name__)

EXPORT_FORMAT = 5  # 3 added the description, `checksum` and the training images' hashes, 4 the map, 5 `keep_panoramas`
WEIGHTS = "backbone.safetensors"
RECORD = "preprocessing.json"
SCRIPT = "load.py"
TRAINED_ON = "trained_on.npy"


@dataclass(frozen=True)
class SavedEncoder:
    description: Description
    weights: "State"
    run: Run | None = None  # the run that it was read from


def read_encoder(file: Path, registry: "Registry") -> SavedEncoder | None:
    """Read a run's encoder or an export's weights. Any other file has no description, and gives None."""
    from ucl_dist.engine import checkpoints

    run = run_of(file)
    if run:
        return read_from_run(run, file.stem, registry)
    if "description" not in checkpoints.header_of(file):
        return _of_an_earlier_export(file, registry)
    weights, header = checkpoints.read(file)
    return SavedEncoder(validated(Description, header["description"]), weights)


def read_from_run(run: Run, name: str, registry: "Registry") -> SavedEncoder:
    """Read the encoder as the run scores it now: a later scoring may have another crop, or deeper images."""
    from ucl_dist.engine import checkpoints

    weights, header = checkpoints.read(run.encoder(name))
    keys = stored_stack(run)
    if "description" in header:
        description = validated(Description, header["description"])
    else:
        description = migrations.encoder(header, name, weights.keys(), keys.tree, run.record(), registry)
    manifest = run.manifest()
    now = {"crop": float(keys.value("eval.crop")), "white": white_of(manifest) if manifest else DEEPEST}
    preprocessing = description.preprocessing.model_copy(update=now)
    return SavedEncoder(description.model_copy(update={"preprocessing": preprocessing}), weights, run)


def run_of(file: Path) -> Run | None:
    """Return the run whose encoder the file is."""
    run = Run(file.parent.parent)
    return run if file.is_file() and file.parent.name == "encoders" and run.exists else None


def _export_record(file: Path) -> dict[str, Any]:
    """Return the record of the export whose weights the file is. It is empty for any other file."""
    record = file.with_name(RECORD)
    is_export = file.name == WEIGHTS and file.is_file() and record.is_file() and '"max_side"' in read_text(record)
    return read_json(record, EXPORT_FORMAT) if is_export else {}


def exported_hashes(file: Path, checksum: str) -> np.ndarray | None:
    """Return the hashes of an export's training images, if `file` is its weights and still has that checksum."""
    from ucl_dist.engine import checkpoints

    header = checkpoints.header_of(file)
    is_ours = "description" in header or _export_record(file)
    if not is_ours or not file_digest(file).startswith(checksum):
        return None
    hashes = file.with_name(TRAINED_ON)
    if hashes.is_file() and file_digest(hashes) == header.get("trained_on"):
        return np.load(hashes, allow_pickle=False)
    log.warning("%s has no %s of its own, so images that it was trained on may be scored.", file, TRAINED_ON)
    return None


def _of_an_earlier_export(file: Path, registry: "Registry") -> SavedEncoder | None:
    from ucl_dist.models.backbones import any_size_keys
    from ucl_dist.models.weights import read_tensors

    record = _export_record(file)
    if "network" not in record:
        return None
    script = file.with_name(SCRIPT)
    description = migrations.export(record, read_text(script) if script.is_file() else "")
    network = description.network
    source = record["source"]
    run = Run(file.absolute().parent.parent.parent)  # by default, an export lies in its run
    if run.exists and run.record()["id"] == source["id"] and run.encoder(source["task"]).is_file():
        trained = read_from_run(run, source["task"], registry).description
        description = trained.model_copy(update={"preprocessing": description.preprocessing})
    elif network.is_among(registry.backbones) and any_size_keys(registry.backbone(network.model), network):
        log.warning(
            "%s is of an earlier release, and does not record whether its network pads images to whole patches, as "
            "one that was trained with smaller views does. It is read without padding. To be sure, export it again.",
            file,
        )
    return SavedEncoder(description, read_tensors(file))
