"""Finding a backbone in a file of weights, as training code of any kind saves them."""

import logging
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from ucl_dist.models.by_order import matched_by_order
from ucl_dist.models.weight_files import WRAPPERS, State, read_tensors, record_beside
from ucl_dist.runtime.errors import UserError, listing

__all__ = ["State", "fitted", "load_file", "load_whole", "read_tensors"]

log = logging.getLogger(__name__)

HEAD = re.compile(r"fc|heads?|head_dist|classifier|last_linear|aux\d|AuxLogits")
FOLLOWER = re.compile(r"momentum|target|slow|old_|past|frozen|encoder_k|(?<![a-z])ema(?![a-z])")
LEAST_SHARE = 1 / 3  # of a network's keys, in a file that joins queries, keys and values where the network does not
# What a file seems to be, by a key that only that kind has.
KINDS = {
    r"lora_[AB]": "a LoRA adapter. Merge it into its model, and save that",
    r"embedder\.embedder\.|embeddings\.patch_embedding": "in the layout of Hugging Face's transformers. "
    "Name the folder with its config.json in model.backbone",
    r"visual\.(conv1|trunk)\.": "a CLIP model of OpenAI's or OpenCLIP's, whose image tower is a timm/ network",
    r"class_token": "a ViT of torchvision's",
    r"patch_embed\.proj\.": "a vision transformer in timm's layout",
    r"layer1\.0\.conv3\.": "a ResNet with bottlenecks, such as torchvision/resnet50",
    r"layer1\.0\.conv2\.": "a ResNet without bottlenecks, such as torchvision/resnet18",
}


def load_file(network: nn.Module, path: Path, prefix: str | None, adapted: Callable[[State, Any], State]) -> None:
    """`adapted` may rename and resize the weights that lie under the prefix."""
    tensors = {key: tensor for key, tensor in read_tensors(path).items() if not key.startswith("whitening.")}
    if not tensors:
        raise UserError(f"{path} holds no state dict. If it is a whole pickled model, save its `state_dict()`.")
    wanted = _wanted(network)
    named = "".join(f"{name}." for name in (prefix or "").split(".") if name and name not in WRAPPERS)
    places = {one: _under(one, tensors) for one in (_prefixes(tensors, wanted) if prefix is None else [named])}
    found = _most_alike(places, wanted)
    if any(_misfits(network, state) for state in found.values()):
        found = _most_alike({one: _nearest(state, network, adapted) for one, state in places.items()}, wanted)
    model_type = record_beside(path, "config.json").get("model_type")
    # Shapes do not show strides or activations, so a folder that records its own network is not forced into another.
    if not model_type and not any(wanted.keys() <= state.keys() for state in found.values()):
        found = _by_order(places, wanted, path) or found
    prefix = _chosen(found, wanted, path)
    try:
        heads = load_whole(network, found[prefix], str(path))
    except UserError as error:
        raise UserError(f"{error}{_seeming(path, tensors, model_type)}") from None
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


def _prefixes(tensors: State, wanted: State) -> list[str]:
    """Return the prefixes under which enough tensors lie to be the network, or the most of a file that has fewer."""
    counts = Counter(key[: dot.end()] for key in tensors for dot in re.finditer(r"\.", key))
    least = LEAST_SHARE * min(len(wanted), len(tensors))
    return ["", *(prefix for prefix, count in counts.items() if count >= least)]


def _under(prefix: str, tensors: State) -> State:
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


def _nearest(state: State, network: nn.Module, adapted: Callable[[State, Any], State]) -> State:
    """Adapt the weights, unless that loses some of the network's keys."""
    wanted = _wanted(network).keys()
    return max(fitted(state, network, adapted), state, key=lambda one: len(wanted & one.keys()))


def _most_alike(places: dict[str, State], wanted: State) -> dict[str, State]:
    """Keep the places with the most of the network's keys. Of two that lie within each other, keep the inner."""
    counts = {prefix: len(wanted.keys() & state.keys()) for prefix, state in places.items()}
    best = [prefix for prefix in places if counts[prefix] == max(counts.values())]
    if not counts[best[0]]:
        return {best[0]: places[best[0]]}

    def is_around_a_copy(outer: str) -> bool:
        inner = [one for one in best if one != outer and one.startswith(outer)]
        return any(_are_equal(places[outer], places[one], wanted) for one in inner)

    return {prefix: places[prefix] for prefix in best if not is_around_a_copy(prefix)}


def _by_order(places: dict[str, State], wanted: State, path: Path) -> dict[str, State]:
    found = {}
    for prefix, state in places.items():
        names = matched_by_order(state, wanted)
        if names:
            taken = set(names.values())
            rest = {key: state[key] for key in state if key not in taken and not key.endswith("num_batches_tracked")}
            found[prefix] = {**rest, **{ours: state[theirs] for ours, theirs in names.items()}}
    if found:
        log.warning("%s has other names than the backbone. Its layers are matched by their shapes, in order.", path)
    return found and _most_alike(found, wanted)


def _are_equal(one: State, other: State, wanted: State) -> bool:
    return all(key in other and one[key].equal(other[key]) for key in wanted if key in one)


def _chosen(found: dict[str, State], wanted: State, path: Path) -> str:
    """Of a pair of networks, return the prefix of the one that its method is scored by."""
    best = [one for one in found if "teacher" in one] or [one for one in found if not FOLLOWER.search(one)] or [*found]
    first = found[best[0]]
    if wanted.keys() <= first.keys() and not all(_are_equal(first, found[one], wanted) for one in best[1:]):
        names = [prefix[:-1] or "." for prefix in best]
        raise UserError(f"{path} holds several such networks: {listing(names)}. Name one in model.weights_prefix.")
    return best[0]


def _seeming(path: Path, tensors: State, model_type: str | None) -> str:
    """Return a line that says what the file seems to be, if anything shows it."""
    if model_type:
        return f"\nIt is a {model_type} model of transformers'. For that network, set model.backbone={path.parent}."
    kinds = (kind for mark, kind in KINDS.items() if any(re.search(mark, key) for key in tensors))
    return next((f"\nIt seems to be {kind}." for kind in kinds), "")


def _misfits(network: nn.Module, state: State) -> list[str]:
    wanted = _wanted(network)
    parts = {key.partition(".")[0] for key in wanted} | dict(network.named_children()).keys()

    def is_the_backbones(key: str) -> bool:
        first = key.partition(".")[0]
        is_ignored = HEAD.fullmatch(first) or key.endswith(("num_batches_tracked", "mask_token", "position_ids"))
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
    """Load all of the network's weights, or none. Return the names of the heads that `state` has besides."""
    misfits = _misfits(network, state)
    if misfits:
        found = f"It has keys such as {listing(state, 2)}. " if state else ""
        raise UserError("\n".join([f"{origin} does not fit the backbone.", *misfits, f"{found}Check model.backbone."]))
    wanted = _wanted(network)
    network.load_state_dict({key: state[key] for key in wanted}, strict=False)
    parts = {key.partition(".")[0] for key in wanted}
    extra = [key for key in state if key not in wanted and not key.endswith("num_batches_tracked")]
    return {key if key.partition(".")[0] in parts else key.partition(".")[0] for key in extra}
