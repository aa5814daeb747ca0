"""The copy of the code that a job runs, so that later edits never reach it."""

import json
import shutil
from pathlib import Path

from ucl_dist.config import Config
from ucl_dist.data.shards.manifest import shard_folder
from ucl_dist.data.shards.status import resolve_loader
from ucl_dist.experiments.plugins import Plugin
from ucl_dist.runtime.storage import file_digest, writing
from ucl_dist.workflows.provenance import PACKAGE, SNAPSHOT_COMMIT, commit


def copy_package(folder: Path) -> None:
    target = folder / "code" / PACKAGE.name
    with writing(target):
        shutil.copytree(PACKAGE, target, ignore=shutil.ignore_patterns("__pycache__"))
        (target / SNAPSHOT_COMMIT.name).write_text(commit() or "")


def frozen_config(config: Config, folder: Path, gpus: bool) -> str:
    """Return JSON that depends on no environment variable, and names copies of the plug-ins and the class list."""

    def copy(path: Path) -> str:
        target = folder / "files" / file_digest(path)[:12] / path.name
        with writing(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)
        return str(target)

    tree = config.model_dump(mode="json")
    data = config.data
    tree["plugins"] = [str(Plugin(path).copy_into(folder / "files")) for path in config.plugins]
    tree["data"].update(root=str(data.source), shards=str(shard_folder(data)), loader=resolve_loader(data))
    tree["data"].update(classes=data.classes and copy(data.classes), download=False)
    if config.train.device == "auto":  # a job that was given GPUs and sees none must fail, not crawl
        tree["train"]["device"] = "cuda" if gpus else "cpu"
    return json.dumps(tree)
