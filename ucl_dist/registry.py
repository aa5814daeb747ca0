"""Objectives, strategies and backbones by name: ours, and those in a user's plug-in files."""

import sys
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ucl_dist.config import Config
from ucl_dist.errors import UserError
from ucl_dist.models import backbones
from ucl_dist.objectives.barlow import BarlowTwins
from ucl_dist.objectives.byol import BYOL
from ucl_dist.objectives.emp_ssl import EMPSSL
from ucl_dist.objectives.mcc import MCC, LeaveOneOutMCC
from ucl_dist.objectives.objective import Objective
from ucl_dist.objectives.scale import SCALE
from ucl_dist.objectives.simclr import SimCLR
from ucl_dist.objectives.simsiam import SimSiam
from ucl_dist.objectives.supervised import Supervised
from ucl_dist.objectives.vicreg import VICReg
from ucl_dist.storage import digest, read_text
from ucl_dist.strategies.agem import AGEM
from ucl_dist.strategies.atd import ATD
from ucl_dist.strategies.cassle import CaSSLe
from ucl_dist.strategies.der import DER
from ucl_dist.strategies.gss import GSS
from ucl_dist.strategies.lump import LUMP
from ucl_dist.strategies.multitask import Multitask
from ucl_dist.strategies.pnn import PNN
from ucl_dist.strategies.replay import Replay
from ucl_dist.strategies.si import SI
from ucl_dist.strategies.strategy import Strategy

OBJECTIVES: dict[str, type[Objective]] = {
    "mcc": MCC,
    "mcc_loo": LeaveOneOutMCC,
    "emp_ssl": EMPSSL,
    "scale": SCALE,
    "simsiam": SimSiam,
    "barlow": BarlowTwins,
    "simclr": SimCLR,
    "byol": BYOL,
    "vicreg": VICReg,
    "supervised": Supervised,
}
STRATEGIES: dict[str, type[Strategy]] = {
    "multitask": Multitask,
    "pnn": PNN,
    "lump": LUMP,
    "replay": Replay,
    "gss": GSS,
    "der": DER,
    "agem": AGEM,
    "si": SI,
    "cassle": CaSSLe,
    "atd": ATD,
}


class Registry:
    """A plug-in is a Python file that defines any of the dicts OBJECTIVES, STRATEGIES and BACKBONES."""

    def __init__(self, plugins: Sequence[Path] = ()) -> None:
        self.objectives, self.strategies = dict(OBJECTIVES), dict(STRATEGIES)
        self.backbones: dict[str, backbones.Factory] = {}
        for path in plugins:
            self._add(path)

    def backbone(self, name: str) -> backbones.Factory:
        return backbones.factory(name, self.backbones)

    def check(self, config: Config) -> None:
        """Refuse a composition that makes no sense."""
        self.backbone(config.model.backbone)
        objective = self.objectives[config.objective.name]
        strategies = {name: self.strategies[name] for name in config.strategies}
        parts = {config.objective.name: objective, **strategies}
        growing = [name for name, strategy in strategies.items() if strategy.grows_backbone]
        for name, part in parts.items():
            if reason := part.refusal(config, objective):
                raise UserError(f"Cannot use {name}: {reason}.")
            if growing and part.copies_backbone:
                raise UserError(f"Cannot use {name}: it follows one backbone, and {growing[0]} adds one a task.")
        if config.memory.policy != "none" and not any(strategy.needs_memory for strategy in strategies.values()):
            raise UserError("memory.policy is set, and no strategy uses the memory. Add one, such as -c replay.")
        if config.memory.policy == "by_strategy" and set(strategies) <= STRATEGIES.keys() - {"gss"}:
            raise UserError("memory.policy=by_strategy needs a strategy that fills the memory, such as -c gss.")

    def _add(self, path: Path) -> None:
        module = _import(path)
        tables: dict[str, tuple[dict[str, Any], type | None]] = {
            "OBJECTIVES": (self.objectives, Objective),
            "STRATEGIES": (self.strategies, Strategy),
            "BACKBONES": (self.backbones, None),
        }
        if not any(hasattr(module, title) for title in tables):
            raise UserError(f"The plug-in {path} defines none of {', '.join(tables)}.")
        for title, (table, base) in tables.items():
            for name, value in getattr(module, title, {}).items():
                if name in table or name == "resnet18" or not name.isidentifier():
                    raise UserError(f"{path}: the name '{name}' in {title} is taken, or is not one word.")
                if base and not (isinstance(value, type) and issubclass(value, base)):
                    raise UserError(f"{path}: '{name}' in {title} must be a subclass of {base.__name__}.")
                table[name] = value


def _import(path: Path) -> types.ModuleType:
    """Named after its source, so that an edited file is a new module and an unchanged one runs once."""
    source = read_text(path)
    name = f"ucl_dist_plugin_{digest(source)[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec"), module.__dict__)
        except Exception as error:
            del sys.modules[name]
            raise UserError(f"The plug-in {path} cannot be imported: {error!r}.") from error
    return sys.modules[name]
