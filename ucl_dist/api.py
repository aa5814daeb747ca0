"""The Python interface, for notebooks and scripts. Each name is also an attribute of `ucl_dist`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ucl_dist.config import Config
from ucl_dist.config.text import parse_override
from ucl_dist.evaluation.records import EncoderScores, Results
from ucl_dist.experiments import loading
from ucl_dist.experiments.encoder_files import WEIGHTS, read_encoder
from ucl_dist.experiments.grid import Branches, expand
from ucl_dist.experiments.notebooks import write_plugin
from ucl_dist.experiments.registry import Registry
from ucl_dist.experiments.runs import ACCEPTED, Run
from ucl_dist.experiments.status import status_of
from ucl_dist.runtime.console import show_messages
from ucl_dist.runtime.errors import UserError
from ucl_dist.workflows import continuing, embedding, training
from ucl_dist.workflows import convert as converting
from ucl_dist.workflows import export as exporting
from ucl_dist.workflows import forget as forgetting
from ucl_dist.workflows.encoder import Encoder, build_encoder, load_from_run
from ucl_dist.workflows.evaluate import Request, rescore, score_backbone

Word = str | Path | type  # a preset, a YAML file, a `key=value`, or a class to use as a plug-in


def load_config(*words: Word) -> Config:
    """Resolve presets, YAML files and `key=value` overrides, as on the command line.

    A class is switched on under its name in snake case: `MyDER` is `-c my_der`.
    """
    presets, overrides, files = _split(words)
    resolved = loading.resolve(presets, overrides, plugins=files)
    loading.accept([resolved])
    return resolved.config


def branch_config(run: str | Path, task: int | str, *words: Word, plugins: Sequence[str | Path] = ()) -> Config:
    """Return the config of a branch from the end of a run's task, with further presets and overrides."""
    presets, overrides, files = _split(words, plugins)
    [planned] = expand(presets, overrides, [], [], Branches(_files([run]), str(task)), files)
    return planned.config


def train(config: Config) -> Path:
    """Train or resume in this process, and return the run's folder."""
    show_messages(True)
    return training.train(config).path


def continue_run(
    run: str | Path, *words: Word, plugins: Sequence[str | Path] = (), after: int | str | None = None
) -> Path:
    """Train a finished run on the tasks that have arrived since, in this process. `status` tells how that ended.

    With `after`, all that followed that task is undone first.
    """
    show_messages(True)
    presets, overrides, files = _split(words, plugins)
    continuing.continue_run(_run(run).path, continuing.Continuation(overrides, files, presets, after))
    return _run(run).path.absolute()


def status(run: str | Path) -> dict[str, Any]:
    """Return what `ucl-dist status --json` prints of a run."""
    return status_of(_run(run))


def evaluate(
    run: str | Path | None,
    *words: Word,
    task: int | str = "last",
    on: str | Path | None = None,
    protocols: Sequence[str] = (),
    plugins: Sequence[str | Path] = (),
) -> EncoderScores:
    """Score one of a run's encoders or, without a run, the backbone that the words name."""
    show_messages(True)
    presets, overrides, files = _split(words, plugins)
    if run and presets:
        raise UserError("A run has its config already. Give only key=value words.")
    request = Request(task, None if on is None else str(on), overrides, files, protocols)
    return rescore(_run(run), request) if run else score_backbone(presets, request)


def embed(
    run: str | Path,
    images: str | Path,
    out: str | Path,
    *overrides: str,
    task: int | str = ACCEPTED,
    plugins: Sequence[str | Path] = (),
    space: int | str | None = None,
) -> Path:
    """Write the `features` and `paths` of a folder, a list or packs of images to an .npz.

    With a `space`, the features are given in that of the encoder after that earlier task.
    """
    source, target = _files([images, out])
    return embedding.embed(_run(run).path, source, target, task, overrides, _files(plugins), False, space)


def convert(
    run: str | Path,
    embeddings: str | Path,
    out: str | Path,
    task: int | str = ACCEPTED,
    plugins: Sequence[str | Path] = (),
) -> Path:
    """Bring stored embeddings into the space of the encoder after `task`."""
    source, target = _files([embeddings, out])
    return converting.convert(_run(run).path, source, target, task, _files(plugins))


def export(
    run: str | Path,
    out: str | Path | None = None,
    task: int | str = ACCEPTED,
    onnx: bool = False,
    plugins: Sequence[str | Path] = (),
) -> Path:
    """Write an encoder for use without ucl-dist, and return its folder."""
    return exporting.export(
        _run(run).path, task, _files([out])[0] if out else None, plugins=_files(plugins), with_onnx=onnx
    )


def forget(run: str | Path, *files: str | Path) -> forgetting.Forgotten:
    """Remove these images' pixels from all that a run keeps. Trained weights are not unlearned."""
    show_messages(True)
    return forgetting.forget(_run(run), _files(files))


def read_results(run: str | Path) -> Results:
    """Return a finished run's results.json."""
    return _run(run).results()


def read_metrics(run: str | Path) -> list[dict[str, Any]]:
    """Return one dict for each optimiser step so far."""
    return _run(run).metrics()


def load_encoder(run: str | Path, task: int | str = ACCEPTED, plugins: Sequence[str | Path] = ()) -> Encoder:
    """Return a run's encoder after `task`, or its `best` or `untrained` one, or the encoder in an export's folder.

    It is frozen and in evaluation mode. A plug-in's encoder needs the plug-in's file.
    """
    folder = _run(run)
    files = _files(plugins)
    if folder.exists or not (folder.path / WEIGHTS).is_file():
        folder.record()  # which says so if this is no run at all
        return load_from_run(folder, folder.encoder_name(task), files)
    if task not in (ACCEPTED, "last"):
        raise UserError(f"{folder.path} is an export, which holds one encoder. Leave the task out.")
    saved = read_encoder(folder.path / WEIGHTS, Registry(files))
    if saved is None:
        raise UserError(f"{folder.path} does not record its network. Export its run again, or use its load.py.")
    return build_encoder(saved, files)


def _split(words: Sequence[Word], plugins: Sequence[str | Path] = ()) -> tuple[list[str], list[str], list[Path]]:
    """Return the presets and files among the words, the overrides, and the plug-ins with one for any classes."""
    overrides = [word for word in words if isinstance(word, str) and "=" in word]
    classes = [word for word in words if isinstance(word, type)]
    if not classes:
        return [str(word) for word in words if word not in overrides], overrides, _files(plugins)
    file, tables = write_plugin(classes)
    names = {part: name for table in tables.values() for name, part in table.items()}
    switches = [f"eval.options.{name}={{}}" for name in tables.get("PROTOCOLS", ())]
    switches += [f"memory.policy={name}" for name in tables.get("POLICIES", ())]
    by_key = [*tables.get("PROTOCOLS", {}).values(), *tables.get("POLICIES", {}).values(), *overrides]
    presets = [names[word] if isinstance(word, type) else str(word) for word in words if word not in by_key]
    typed = [word for word in overrides if word.startswith("plugins=")]
    files = [path for word in typed for path in parse_override(word)["plugins"]]
    return presets, [*switches, *(word for word in overrides if word not in typed)], [*_files([*plugins, *files]), file]


def _files(paths: Sequence[str | Path]) -> list[Path]:
    return [Path(path).expanduser() for path in paths]


def _run(path: str | Path) -> Run:
    return Run(Path(path).expanduser())
