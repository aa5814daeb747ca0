"""The interface of a strategy: anything that is added to an objective against forgetting."""

from typing import Any, ClassVar

from ucl_dist.config import Config
from ucl_dist.engine.hooks import Hooks


class Strategy(Hooks):
    """A subclass overrides any of the hooks, and says here what it needs."""

    needs_tasks: ClassVar[bool] = False  # task ids or boundaries
    needs_memory: ClassVar[bool] = False
    grows_backbone: ClassVar[bool] = False  # and so rules out whatever copies it
    needs_stream_rows: ClassVar[bool] = False  # the first rows of the main crops must be the arriving images

    @classmethod
    def refusal(cls, config: Config, objective: Any) -> str | None:
        if cls.needs_tasks and not config.knows_tasks:
            setting = "joint training has none" if config.joint else "an online stream hides them"
            return f"it needs task boundaries, and {setting}"
        if cls.needs_memory and config.memory.policy == "none":
            return "it needs a memory: set memory.policy"
        if cls.needs_stream_rows and getattr(config.strategies.get("replay"), "memory_only", False):
            return "it works on the arriving images, which strategies.replay.memory_only leaves out of the step"
        return None
