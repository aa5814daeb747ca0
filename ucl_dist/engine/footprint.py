"""How a step is made to fit its device's memory, and what to tell a user whose step does not."""

import copy
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ucl_dist.config import Config
from ucl_dist.engine.dry_run import DryRun, StepCost
from ucl_dist.engine.learner import Learner
from ucl_dist.runtime.errors import UserError

USABLE = 0.9  # of a device's memory. Gaps between tensors and the libraries' workspaces take the rest
SAFE_IN_PARTS = 0.75  # recomputation frees tensors of many sizes, and the gaps between them reach a third of its peak
USABLE_IN_PARTS = 0.6  # above this, the allocator would often have to wait, and give its memory back
HOPELESS = 1.15  # of it. An estimate may be out by that much, so a smaller step is given a try
SMALLER_EXPERIMENT = "lower stream.batch, views.count or data.size, which changes the experiment"


class DoesNotFitError(UserError):
    """A step is too large for its device."""


@dataclass(frozen=True)
class Fit:
    micro_batch: int | None
    cost: StepCost

    def is_safe_in(self, memory: int) -> bool:
        """Return whether it leaves the room that gaps between tensors take."""
        return self.cost.peak <= (SAFE_IN_PARTS if self.micro_batch else USABLE) * memory


def fit(dry_run: DryRun, ranks: int, memory: int) -> Fit:
    """Return the user's `train.micro_batch`; else the least recomputation that fits; else the most that was worth
    trying.
    """
    config = dry_run.config
    best = Fit(config.train.micro_batch, dry_run.step_cost(ranks, config.train.micro_batch))
    if config.train.micro_batch:
        return best
    rows = math.ceil(best.cost.crops / ranks)
    group = math.ceil(best.cost.crops / config.views.count / ranks) * (config.model.bn_views or config.views.count)
    while best.cost.peak > (USABLE_IN_PARTS if best.micro_batch else USABLE) * memory and rows > 1:
        within_group = rows < group
        # Whole groups take turns more cheaply than parts of one, so the halving stops at a group on its way.
        rows = max(math.ceil(rows / 2), group if rows > group else 1)
        cost = dry_run.step_cost(ranks, rows)
        gain = best.cost.peak - cost.peak
        if gain > 0:
            best = Fit(rows, cost)
        # Each halving gains at most half of what the last did, so all that are left gain no more than this one.
        if within_group and (gain < 0.02 * cost.peak or cost.peak - gain > HOPELESS * memory):
            break
    return best


def fewest_ranks(dry_run: DryRun, memory: int) -> int | None:
    """That need no recomputation. None if no number does."""
    usable = USABLE * memory
    alone = dry_run.step_cost(1, None)
    if alone.peak <= usable:
        return 1
    # A rank's memory is a fixed part and its share of the rest. Two sizes give both, and so a place to start.
    many = alone.crops
    fixed = dry_run.step_cost(many, None).peak
    if fixed > usable:
        return None
    ranks = max(2, math.floor((alone.peak - fixed) / (usable - fixed)))
    while ranks > 2 and dry_run.step_cost(ranks, None).peak <= usable:
        ranks -= 1
    while ranks < many and dry_run.step_cost(ranks, None).peak > usable:
        ranks += max(1, ranks // 16)
    return ranks


def surely_fits(learner: Learner, crop_bytes: int, ranks: int, memory: int) -> bool:
    """Return a generous bound, which spares most runs the seconds that a dry run takes."""
    config = learner.config
    crops = (config.stream.batch + config.replay_batch * len(config.strategies)) * config.views.count / ranks
    weights = sum(parameter.nbytes for parameter in learner.parameters())
    pixels = 100 * config.data.size**2  # a crop, and the copies that it is made through
    grows = any(hooks.grows_backbone for hooks in learner.hooks)
    return 2 * (crops * (crop_bytes + pixels) + 4 * weights) * (learner.tasks if grows else 1) < memory


def crops_per_arrival(learner: Learner) -> float:
    config = learner.config
    replays = any(hooks.replays for hooks in learner.hooks)
    return config.views.count * (1 + replays * config.replay_batch / config.stream.batch)


def bytes_per_crop(learner: Learner, value_bytes: int) -> int:
    """Return the activations that the backbone keeps for its backward pass, measured on the CPU."""
    backbone = copy.deepcopy(learner.training_pass()).to("cpu", torch.float32)
    size = learner.config.data.size
    weights = {parameter.data_ptr() for parameter in backbone.parameters()}
    kept: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if tensor.data_ptr() not in weights:
            kept[tensor.data_ptr()] = tensor.numel() * (value_bytes if tensor.is_floating_point() else 8)
        return tensor

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        backbone(torch.zeros(2, 3, size, size))
    return sum(kept.values()) // 2


def cannot_fit(config: Config, best: Fit, ranks: int, memory: int) -> UserError:
    needs = (
        f"A step of {best.cost.crops:,} crops on {ranks} x {memory / 2**30:.1f} GiB does not fit: a device would need"
    )
    if config.train.micro_batch:
        return DoesNotFitError(
            f"{needs} {best.cost.peak / 2**30:.1f} GiB with train.micro_batch={config.train.micro_batch}.\n"
            "Leave that key out, and the run chooses a value that fits if there is one."
        )
    return DoesNotFitError(
        f"{needs} {best.cost.peak / 2**30:.1f} GiB, even with recomputation.\n"
        f"Use more devices or larger ones: `ucl-dist plan` tells how many. Otherwise {SMALLER_EXPERIMENT}."
    )


def out_of_memory(rows: int, micro_batch: int | None) -> UserError:
    """Advise a rank that has `rows` crops in the step that failed, or none if it was evaluating."""
    if not rows:
        return UserError("The device ran out of memory outside a step. Lower eval.batch, which changes no result.")
    lines = [f"The device ran out of memory, with {rows:,} crops of a step. Is another program using it?"]
    smaller = min(rows, micro_batch or rows) // 2
    if smaller:
        lines.append(f"train.micro_batch={smaller} takes less, and does not change the result.")
    return UserError("\n".join([*lines, f"Failing that, use more devices, or {SMALLER_EXPERIMENT}."]))
