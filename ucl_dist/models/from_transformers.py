"""transformers' networks, as `transformers/CLASS`. `model.args` holds their config, so a run needs no other file."""

import copy
import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ucl_dist.config.schema import Model
from ucl_dist.config.text import Tree, flatten
from ucl_dist.models import transformers_features
from ucl_dist.models.backbones import IMAGENET, Backbone, Normalisation, architecture, call_source
from ucl_dist.models.description import Description
from ucl_dist.models.preprocessors import PREPROCESSOR, write_preprocessor
from ucl_dist.models.transformers_features import Features
from ucl_dist.models.weight_files import State, read_record
from ucl_dist.runtime.errors import UserError, need, unknown

FAMILY = "transformers/"
RANDOM = re.compile(r".*(dropout|drop_path|drop_rate|layerdrop).*|pos_embed_(shift|jitter|rescale)|mask_ratio")
UNUSED = re.compile(r"stage_names|out_features|out_indices|pooler_.*|initializer_.*|decoder_.*|encoder_stride")
HALVES = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
# What each kind was first published with, for a folder that has no processor. The others had ImageNet's.
NORMALISATIONS = {
    "CLIP": ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),
    **dict.fromkeys(("ViTModel", "Siglip", "Beit", "Bit", "MobileNet"), HALVES),
}


def _class_of(spec: Model) -> Any:
    need("transformers", extra="transformers")
    import transformers

    kind: Any = getattr(transformers, architecture(spec), None)
    takes_images = getattr(kind, "main_input_name", None) == "pixel_values"
    # One with parts may name networks of other libraries, which would be downloaded.
    if not takes_images or kind.config_class.sub_configs or kind.__name__.startswith("Timm"):
        raise UserError(f"{spec.backbone} is no image encoder of transformers', as ViTModel and ResNetModel are.")
    return kind


def _defaults(config_class: Any) -> Tree:
    """Return the keys that describe a network of this kind. Those that all kinds share may name code to download."""
    from transformers import PreTrainedConfig

    shared = PreTrainedConfig().to_dict()
    return {name: value for name, value in _plain(config_class()).items() if name not in shared}


def _plain(config: Any) -> Tree:
    return {name: list(value) if isinstance(value, tuple) else value for name, value in config.to_dict().items()}


def _check(spec: Model) -> None:
    known = _defaults(_class_of(spec).config_class)
    for name in spec.args.keys() - known.keys():
        raise unknown("key", f"model.args.{name}", [f"model.args.{other}" for other in known])
    if spec.pretrained:
        raise UserError("For published weights, give their name in model.backbone, as in microsoft/resnet-50.")


def _arguments(spec: Model) -> Tree:
    """The network is random in training only where an argument asks for it."""
    defaults = _defaults(_class_of(spec).config_class)
    random = [name for name, value in defaults.items() if value and RANDOM.fullmatch(name)]
    return {**{name: None if name.startswith("pos_embed") else 0.0 for name in random}, **spec.args}


def network_keys(folder: Path) -> Tree:
    """Return the config keys that build the image encoder of a folder which transformers saved."""
    need("transformers", extra="transformers")
    import transformers

    path = folder / "config.json"
    record = read_record(path)
    name = record["model_type"]
    if "auto_map" in record or name not in transformers.CONFIG_MAPPING:
        raise UserError(
            f"{path} is of a {name} model that needs code of its own, or a later release of transformers than "
            f"{transformers.__version__}. ucl-dist runs no such code. A plug-in can build the network."
        )
    if record.get("quantization_config"):
        raise UserError(f"{path} is of a quantised model, which cannot be trained. Name the original.")
    config_class = transformers.CONFIG_MAPPING[name]
    classes = " ".join(record.get("architectures") or ["CLIPModel"] * (name == "clip"))
    with _refusing(path):
        if "vision_config" in config_class.sub_configs:
            # Earlier releases wrote a second copy, which wins. The projection's width is the whole model's.
            tower = {**(record.get("vision_config") or {}), **(record.get("vision_config_dict") or {})}
            record = {**tower, "projection_dim": record.get("projection_dim", 512)}
            config_class = config_class.sub_configs["vision_config"]
        if config_class not in transformers.MODEL_MAPPING or config_class.sub_configs:
            raise UserError(f"{path} is of a {name} model, which is not an image encoder and has no tower that is.")
        has_projection = re.search(r"\bCLIP(Model|VisionModelWithProjection)\b", classes)
        kind = "CLIPVisionModelWithProjection" if has_projection else transformers.MODEL_MAPPING[config_class].__name__
        defaults = _defaults(config_class)
        own = _plain(config_class(**{key: record[key] for key in defaults if key in record}))
    stated = [key for key in defaults if not RANDOM.fullmatch(key) and not UNUSED.fullmatch(key)]
    arguments = {key: own[key] for key in stated if own[key] != defaults[key]}
    return {"model.backbone": FAMILY + kind, **flatten(arguments, "model.args.")}


def processor_of(folder: Path) -> dict[str, Any]:
    """Return the folder's image processor, with the library's defaults for what its file leaves out."""
    if not (folder / PREPROCESSOR).is_file() and "image_processor" not in read_record(folder / "processor_config.json"):
        return {}
    need("transformers", extra="transformers")
    from transformers import AutoImageProcessor

    with _refusing(folder / PREPROCESSOR), _quietly():
        return AutoImageProcessor.from_pretrained(folder, trust_remote_code=False, local_files_only=True).to_dict()


@contextmanager
def _refusing(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the library's validation fails in many ways
        raise UserError(f"transformers cannot read {path}: {str(error).strip().splitlines()[0]}") from error


@contextmanager
def _quietly() -> Iterator[None]:
    from transformers.utils import logging

    level = logging.get_verbosity()
    has_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()


def _build(spec: Model) -> Features:
    with _refusing(Path("model.args")):
        return Features(architecture(spec), _arguments(spec))


def _source(spec: Model) -> list[str]:
    lines = inspect.getsource(transformers_features).splitlines()[2:]
    return [*lines, "", call_source("Features", architecture(spec), {"arguments": _arguments(spec)})]


def _normalisation(spec: Model) -> Normalisation:
    return next((own for start, own in NORMALISATIONS.items() if architecture(spec).startswith(start)), IMAGENET)


def _write_for_library(network: Features, description: Description, folder: Path) -> None:
    model = copy.deepcopy(network.model).float().cpu()
    _build_for(model, description.preprocessing.size)
    with _quietly():
        model.save_pretrained(folder)
    write_preprocessor(folder, description.preprocessing)


@torch.no_grad()
def _build_for(model: Any, size: int) -> None:
    """Resize the position embeddings for good, so that the model takes that size without being asked to."""
    if getattr(model.config, "image_size", size) == size:
        return
    for module in model.modules():
        for name, table in list(module.named_parameters()) if hasattr(module, "interpolate_pos_encoding") else []:
            if name in ("position_embeddings", "position_embedding.weight"):
                resized = module.interpolate_pos_encoding(torch.empty(1, 0, table.shape[-1]), size, size)
                table.data = resized.reshape(*table.shape[:-2], -1, table.shape[-1]).clone()
                model.config.image_size = size


def _adapted(state: State, network: Features) -> State:
    """Rename weights that were saved from the model in memory, as in a Lightning checkpoint."""
    return network.in_file_layout(state)


BACKBONES = {
    FAMILY: Backbone(
        _build,
        reads=("model.args",),
        check=_check,
        source=_source,
        normalisation=_normalisation,
        adapted=_adapted,
        write_for_library=_write_for_library,
    )
}
