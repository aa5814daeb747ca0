"""The Python interface, for notebooks and scripts. Each name is also an attribute of `ucl_dist`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ucl_dist.config import Config
from ucl_dist.experiments import loading
from ucl_dist.experiments.encoder_files import WEIGHTS, read_encoder
from ucl_dist.experiments.registry import Registry
from ucl_dist.experiments.runs import Run
from ucl_dist.runtime.console import show_messages
from ucl_dist.runtime.errors import UserError
from ucl_dist.workflows import continuing, embedding, training
from ucl_dist.workflows.encoder import Encoder, build_encoder, load_from_run


def load_config(*words: str | Path) -> Config:
    """Presets, YAML files and `key=value` overrides, as on the command line."""
    overrides = [word for word in words if isinstance(word, str) and "=" in word]
    return loading.load_config([str(word) for word in words if word not in overrides], overrides)


def train(config: Config) -> Path:
    """Train or resume in this process, and return the run's folder."""
    show_messages(True)
    return training.train(config).path


def continue_run(run: str | Path, *overrides: str, plugins: Sequence[str | Path] = ()) -> Path:
    """Train a finished run on the tasks that have arrived since, in this process."""
    show_messages(True)
    return continuing.continue_run(_run(run).path, overrides, _files(plugins)).path


def embed(
    run: str | Path,
    images: str | Path,
    out: str | Path,
    *overrides: str,
    task: int | str = "last",
    plugins: Sequence[str | Path] = (),
) -> Path:
    """Write the `features` and `paths` of a folder, a list or packs of images to an .npz."""
    source, target = _files([images, out])
    return embedding.embed(_run(run).path, source, target, task, overrides, _files(plugins), own_process=False)


def read_results(run: str | Path) -> dict[str, Any]:
    """A finished run's results.json."""
    return _run(run).results()


def read_metrics(run: str | Path) -> list[dict[str, Any]]:
    """One dict for each optimiser step so far."""
    return _run(run).metrics()


def load_encoder(run: str | Path, task: int | str = "last", plugins: Sequence[str | Path] = ()) -> Encoder:
    """Return a run's encoder after `task`, or its `best` or `untrained` one, or the encoder in an export's folder.

    It is frozen and in evaluation mode. A plug-in's encoder needs the plug-in's file.
    """
    folder = _run(run)
    files = _files(plugins)
    if folder.exists or not (folder.path / WEIGHTS).is_file():
        folder.record()  # which says so if this is no run at all
        return load_from_run(folder, folder.encoder_name(task), files)
    if task != "last":
        raise UserError(f"{folder.path} is an export, which holds one encoder. Leave the task out.")
    saved = read_encoder(folder.path / WEIGHTS, Registry(files))
    if saved is None:
        raise UserError(f"{folder.path} does not record its network. Export its run again, or use its load.py.")
    return build_encoder(saved, files)


def _files(paths: Sequence[str | Path]) -> list[Path]:
    return [Path(path).expanduser() for path in paths]


def _run(path: str | Path) -> Run:
    return Run(Path(path).expanduser())
