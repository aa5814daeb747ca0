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
    """Return the config that these words give on the command line, for `train`.

    Args:
        words: Presets, YAML files and `key=value` strings. A word may also be a class of your own, such as a strategy.
            It is switched on under its name in snake case: `MyDER` is `-c my_der`.

    Raises:
        ucl_dist.runtime.errors.UserError: A key is wrong, or the methods do not go together.
    """
    presets, overrides, files = _split(words)
    resolved = loading.resolve(presets, overrides, plugins=files)
    loading.accept([resolved])
    return resolved.config


def branch_config(run: str | Path, task: int | str, *words: Word, plugins: Sequence[str | Path] = ()) -> Config:
    """Return the config of a new run that starts from the end of another run's task, for `train`.

    Args:
        run: The folder of the run to branch from.
        task: The last task that the two runs share.
        words: Presets and keys to lay over that run's config, as for `load_config`.
        plugins: The files of any plug-ins that the run needs.
    """
    presets, overrides, files = _split(words, plugins)
    [planned] = expand(presets, overrides, [], [], Branches(_files([run]), str(task)), files)
    return planned.config


def train(config: Config) -> Path:
    """Train and score a run in this process, and return its folder.

    If a run with this config has begun, it is resumed. If it has finished, nothing is trained again.
    """
    show_messages(True)
    return training.train(config).path


def continue_run(
    run: str | Path, *words: Word, plugins: Sequence[str | Path] = (), after: int | str | None = None
) -> Path:
    """Train a finished run on the tasks that have arrived since, in this process, and return its folder.

    A rejected update raises no error. `status` gives the outcome, under `last_update`.

    Args:
        run: The run's folder.
        words: Presets and keys that hold from the next task on, as for `load_config`.
        plugins: The files of any plug-ins that the run needs.
        after: First undo all that followed this task, which is given by number or name.
    """
    show_messages(True)
    presets, overrides, files = _split(words, plugins)
    continuing.continue_run(_run(run).path, continuing.Continuation(overrides, files, presets, after))
    return _run(run).path.absolute()


def status(run: str | Path) -> dict[str, Any]:
    """Return a run's state, as `ucl-dist status --json` prints it.

    Returns:
        A dict with `run`, `state`, `busy`, `progress` and `last_update`, which has `time`, `outcome` and `reason`.
        A finished run also fills in `alarm`, the `encoder` that `embed` and `export` take, the headline `protocol`,
        its `accuracy` now and at the `start`, and `tasks`, each with `name`, `accuracy`, `outcome` and `reason`.
    """
    return status_of(_run(run))


def evaluate(
    run: str | Path | None,
    *words: Word,
    task: int | str = "last",
    on: str | Path | None = None,
    protocols: Sequence[str] = (),
    plugins: Sequence[str | Path] = (),
) -> EncoderScores:
    """Score one of a run's encoders, or any backbone, and return the scores.

    Args:
        run: The run's folder, or None to score the backbone that the words name.
        words: Keys such as `eval.k=20`, or a protocol's class. Without a run, they may also be presets.
        task: The encoder after this task, by number or name. Also `accepted`, `last`, `best` or `untrained`.
        on: A public dataset's name, or labelled images, to score on in place of the run's own data.
        protocols: The names of protocols to measure beside kNN.
        plugins: The files of any plug-ins that the run needs.

    Returns:
        A dict as in the run's `evaluations/`. The kNN accuracy is at `["knn"]["all_classes"]["accuracy"]`.
    """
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
    """Write the `features` and `paths` of any number of images to an .npz file, and return its path.

    Args:
        run: The run's folder.
        images: A folder, a list of files, tars or Parquet files.
        out: The file to write. Its name must end in .npz.
        overrides: Keys such as `data.size=128` or `train.precision=fp32`.
        task: The encoder after this task, by number or name. Also `accepted`, `last`, `best` or `untrained`.
        plugins: The files of any plug-ins that the run needs.
        space: Map the features into the space of the encoder after this task, to query an older index.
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
    """Map stored embeddings into another encoder's space, without their images, and return the new file's path.

    Args:
        run: The folder of the run whose encoder made the embeddings.
        embeddings: A file from `embed`, with the features as they were written.
        out: The file to write. It may be the same file.
        task: The encoder whose space to map into, as for `embed`.
        plugins: The files of any plug-ins that the run needs.
    """
    source, target = _files([embeddings, out])
    return converting.convert(_run(run).path, source, target, task, _files(plugins))


def export(
    run: str | Path,
    out: str | Path | None = None,
    task: int | str = ACCEPTED,
    onnx: bool = False,
    plugins: Sequence[str | Path] = (),
) -> Path:
    """Write an encoder for use without ucl-dist, and return its folder.

    Args:
        run: The run's folder.
        out: The folder to write. By default it is under `export/` in the run's folder.
        task: The encoder after this task, by number or name. Also `accepted`, `last`, `best` or `untrained`.
        onnx: Whether to write `backbone.onnx` too. That needs the `onnx` extra.
        plugins: The files of any plug-ins that the run needs.
    """
    return exporting.export(
        _run(run).path, task, _files([out])[0] if out else None, plugins=_files(plugins), with_onnx=onnx
    )


def forget(run: str | Path, *files: str | Path) -> forgetting.Forgotten:
    """Remove images' pixels from all that a run keeps, and never learn them again. Trained weights are not unlearned.

    Args:
        run: The run's folder.
        files: Images, folders, lists or packs. A file that the run has seen may already be deleted.

    Returns:
        Counts of the `images` named, of those that were `learned`, and of those removed `from_memory` and
        `from_shards`.
    """
    show_messages(True)
    return forgetting.forget(_run(run), _files(files))


def read_results(run: str | Path) -> Results:
    """Return a finished run's results.json as a dict.

    The kNN accuracy is at `["knn"]["all_classes"]["accuracy"]`, and `["tasks"]` has an entry for each task.
    """
    return _run(run).results()


def read_metrics(run: str | Path) -> list[dict[str, Any]]:
    """Return a dict for each optimiser step so far, with `step`, `task`, `loss`, `lr` and each term as `loss.NAME`."""
    return _run(run).metrics()


def load_encoder(run: str | Path, task: int | str = ACCEPTED, plugins: Sequence[str | Path] = ()) -> Encoder:
    """Return a saved encoder on the CPU, frozen and in evaluation mode.

    `encoder(encoder.preprocess(images))` gives the images' features. `encoder.description` records its network and its
    preprocessing.

    Args:
        run: The folder of a run or of an export.
        task: The encoder after this task, by number or name. Also `accepted`, `last`, `best` or `untrained`.
            An export holds one encoder, so leave this out for it.
        plugins: The files of any plug-ins that the run needs.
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
