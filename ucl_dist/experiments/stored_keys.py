"""The config keys of a stored run, with those that a later command sets on top."""

from collections.abc import Sequence

from ucl_dist.config.layering import Stack, side_for
from ucl_dist.config.presets import Layer
from ucl_dist.config.schema import DEFAULTS
from ucl_dist.config.text import Tree, flatten, parse_override
from ucl_dist.experiments.runs import Run
from ucl_dist.runtime.errors import UserError, listing

COMMAND = Layer("the command line", "command", {})
OPEN_SECTIONS = ("model.args", "views.groups", "eval.options")  # whose keys the user names


def stored_stack(
    run: Run, own: Tree | None = None, overrides: Sequence[str] = (), may_change: tuple[str, ...] = ()
) -> Stack:
    """Stack the run's config, then the command's `own` keys, then the user's.

    Where config.yaml has been edited, what the run recorded of its training and its scoring counts.
    """
    recorded = {**(run.results()["scoring"] if run.finished else {}), **run.identity()}
    recorded = {key: value for key, value in recorded.items() if key in DEFAULTS or key.startswith(OPEN_SECTIONS)}
    recorded["data.keep_panoramas"] = run.keeps_panoramas
    stack = Stack()
    stack.set(run.config_tree(), COMMAND)
    for section in OPEN_SECTIONS:
        stack.clear(section)
    stack.set({**recorded, **(own or {})}, COMMAND)
    typed = {key: value for override in overrides for key, value in flatten(parse_override(override)).items()}
    if str(typed.get("data.size")).isdecimal():  # an image is never shrunk below what the size needs
        stack.set({"data.max_side": max(int(stack.value("data.max_side")), side_for(int(typed["data.size"])))}, COMMAND)
    for override in map(parse_override, overrides):
        for key in flatten(override):
            if not key.startswith(may_change):
                keys = [f"{name}*" if name.endswith(".") else name for name in may_change]
                raise UserError(f"{key} cannot change after training. Here you can set {listing(keys, 30)}.")
        stack.set(override, COMMAND)
    return stack
