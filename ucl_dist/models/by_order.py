"""Finding a network's weights under other names, by their layers' shapes in order.

That serves a network that was saved within `nn.Sequential`, or by code with names of its own.
"""

import re
from itertools import pairwise

from ucl_dist.models.weight_files import State

Layers = dict[str, dict[str, tuple[int, ...]]]  # the shapes of each layer's tensors


def matched_by_order(state: State, wanted: State) -> dict[str, str]:
    """Return the key in `state` of each wanted one. It is empty unless all layers match, and in only one way."""
    own = _layers(wanted)
    shapes = list(own.values())
    if any(one == other for one, other in pairwise(shapes)):  # such as queries and keys, which may be swapped
        return {}
    found = _layers(state)
    for names in list(found), _as_they_would_be_defined(found, own):
        is_classifier = len(names) == len(own) + 1 and len(found[names[-1]].get("weight", ())) == 2
        body = names[:-1] if is_classifier else names
        if [found[name] for name in body] == shapes:
            return {ours + leaf: theirs + leaf for ours, theirs in zip(own, body, strict=True) for leaf in own[ours]}
    return {}


def _layers(state: State) -> Layers:
    layers: Layers = {}
    for key, tensor in state.items():
        layer, dot, leaf = key.rpartition(".")
        if leaf != "num_batches_tracked":
            layers.setdefault(layer + dot, {})[leaf] = tuple(tensor.shape)
    return layers


def _as_they_would_be_defined(found: Layers, own: Layers) -> list[str]:
    """A safetensors file loses the order. Numbers give it back, and so do the names that the network has too."""
    known = list(dict.fromkeys(part for name in own for part in name.split(".") if not part.isdigit()))

    def place(part: str) -> tuple[int, str]:
        padded = re.sub(r"\d+", lambda number: number[0].zfill(9), part)
        return known.index(part) if part in known else -1, padded

    return sorted(found, key=lambda name: [place(part) for part in name.split(".")])
