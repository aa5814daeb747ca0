"""Starting a backbone from a file of weights, as training code of any kind saves them."""

import logging
import re
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from ucl_dist.runtime.errors import UserError, listing

log = logging.getLogger(__name__)

State = dict[str, Tensor]
WRAPPERS = ("module", "_orig_mod")  # of DDP and of torch.compile
HEAD = re.compile(r"fc|heads?|head_dist|classifier|last_linear|aux\d|AuxLogits|mask_token")
FOLLOWER = re.compile(r"momentum|target|slow|old_|past|frozen|encoder_k|(?<![a-z])ema(?![a-z])")


class _Inert:
    """Stands for any class or function that a checkpoint names, such as those of its run's arguments."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


class _InertDict:
    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


def read_tensors(path: Path) -> State:
    """Every tensor in the file, under its dotted path. No code that the file names is run."""
    try:
        if path.suffix == ".safetensors":
            return dict(_flattened(safetensors.torch.load_file(path)))
        named = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
        stand_ins: list[Any] = [(_InertDict if name.lower().endswith("dict") else _Inert, name) for name in named]
        with torch.serialization.safe_globals(stand_ins):
            return dict(_flattened(torch.load(path, "cpu", weights_only=True)))
    except Exception as error:  # the unpickler fails in many ways, and its messages advise running the code
        raise UserError(
            f"{path} is damaged, or is neither safetensors nor a state dict that loads without running code.\n"
            "Save the network's `state_dict()` alone."
        ) from error


def _flattened(value: object, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield ".".join(name for name in path if name not in WRAPPERS), value
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _flattened(inner, (*path, *str(key).split(".")))


def load_file(network: nn.Module, path: Path, prefix: str | None, adapted: Callable[[State, Any], State]) -> None:
    """`adapted` may rename and resize the weights that lie under the prefix."""
    tensors = read_tensors(path)
    if not tensors:
        raise UserError(f"{path} holds no state dict. If it is a whole pickled model, save its `state_dict()`.")
    named = "".join(f"{name}." for name in (prefix or "").split(".") if name and name not in WRAPPERS)
    prefix = _prefix(tensors, network, path) if prefix is None else named
    own = {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
    heads = load_whole(network, fitted(own, network, adapted), str(path))
    others = {".".join(key.split(".")[: max(1, prefix.count("."))]) for key in tensors if not key.startswith(prefix)}
    left_out = sorted({*others, *(prefix + name for name in heads)})
    log.info(
        "Loaded the whole backbone from %s%s.%s",
        path,
        f", under {prefix[:-1]}" if prefix else "",
        f" Left out: {listing(left_out)}." if left_out else "",
    )


def fitted(state: State, network: nn.Module, adapted: Callable[[State, Any], State]) -> State:
    """Adapt weights that do not fit as they are. If that fails, return them unchanged, to be refused."""
    if not _misfits(network, state):
        return state
    try:
        return adapted(dict(state), network)
    except (KeyError, IndexError, ValueError, RuntimeError, AssertionError, AttributeError):
        return state


def _wanted(network: nn.Module) -> State:
    return {key: value for key, value in network.state_dict().items() if not key.endswith("num_batches_tracked")}


def _prefix(tensors: State, network: nn.Module, path: Path) -> str:
    """Under which most of the network's keys lie. Of a pair of networks, the one that its method is scored by."""
    wanted = _wanted(network)
    counts = Counter[str]()
    for key in tensors:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", key))]
        counts.update(key[:start] for start in starts if key[start:] in wanted)
    best = [prefix for prefix in counts if counts[prefix] == max(counts.values())] or [""]
    best = [prefix for prefix in best if "teacher" in prefix] or [p for p in best if not FOLLOWER.search(p)] or best
    suffixes = [key for key in wanted if best[0] + key in tensors]

    def is_the_first(prefix: str) -> bool:
        return all(prefix + key in tensors and tensors[prefix + key].equal(tensors[best[0] + key]) for key in suffixes)

    if len(suffixes) == len(wanted) and not all(map(is_the_first, best[1:])):
        names = [prefix[:-1] or "." for prefix in best]
        raise UserError(f"{path} holds several such networks: {listing(names)}. Name one in model.weights_prefix.")
    return best[0]


def _misfits(network: nn.Module, state: State) -> list[str]:
    wanted = _wanted(network)
    parts = {key.partition(".")[0] for key in wanted} | dict(network.named_children()).keys()

    def is_the_backbones(key: str) -> bool:
        first = key.partition(".")[0]
        is_ignored = HEAD.fullmatch(first) or key.endswith("num_batches_tracked")
        return not is_ignored and (first in parts or "token" in first)

    shared = [key for key in wanted if key in state]
    kinds = {
        "Missing": [key for key in wanted if key not in state],
        "Of another shape": [
            f"{key} {list(state[key].shape)} for {list(wanted[key].shape)}"
            for key in shared
            if state[key].shape != wanted[key].shape
        ],
        "Not in the backbone": [key for key in state if key not in wanted and is_the_backbones(key)],
        "Not finite": [key for key in shared if not state[key].isfinite().all()],
    }
    return [f"  {kind}: {listing(keys)}" for kind, keys in kinds.items() if keys]


def load_whole(network: nn.Module, state: State, origin: str) -> set[str]:
    """All of the network's weights, or none. Returns the names of the heads that `state` has besides."""
    misfits = _misfits(network, state)
    if misfits:
        found = f"It has keys such as {listing(state, 2)}. " if state else ""
        raise UserError("\n".join([f"{origin} does not fit the backbone.", *misfits, f"{found}Check model.backbone."]))
    wanted = _wanted(network)
    network.load_state_dict({key: state[key] for key in wanted}, strict=False)
    return {key.partition(".")[0] for key in state.keys() - network.state_dict().keys()}
