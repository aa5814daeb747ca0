"""A model's folder, from its path or its name on the Hugging Face hub."""

import re
from pathlib import Path

from ucl_dist.runtime.errors import UserError, need

NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
RECORDS = ["config.json", "preprocessor_config.json", "processor_config.json"]
# Only the first kind that a repository has is fetched, and never its code.
WEIGHTS = (
    ["model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors"],
    ["pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model-*-of-*.bin"],
)


def folder_of(name: str, with_weights: bool) -> Path | None:
    """Return None for a word that is no path. The hub's client keeps the files."""
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser().absolute()
    if "/" not in name and not Path(name).is_file():
        return None
    if Path(name).is_file() or not NAME.fullmatch(name):
        raise UserError(f"model.backbone: there is no folder {name}. A single file of weights goes in model.weights.")
    need("huggingface_hub", extra="transformers")
    for patterns in WEIGHTS if with_weights else [[]]:
        folder = _fetched(name, [*RECORDS, *patterns])
        if any(file for pattern in patterns for file in folder.glob(pattern)):
            break
    return folder


def _fetched(name: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # the client has errors of its own, of its HTTP library's and of the disk's
        raise UserError(
            f"model.backbone={name} is no folder, and the Hugging Face hub did not give it: "
            f"{str(error).strip().splitlines()[0]}\n"
            "A gated model needs `hf auth login`. Without a network, name a folder, or load it once on a machine "
            "that has one and the same home folder. Other libraries' are torchvision/NAME and timm/NAME."
        ) from error
