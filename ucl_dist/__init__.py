"""Unsupervised continual learning that gives the same experiment on one device or many nodes."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ucl_dist.api import (
        Encoder,
        branch_config,
        continue_run,
        convert,
        embed,
        evaluate,
        export,
        forget,
        load_config,
        load_encoder,
        read_metrics,
        read_results,
        status,
        train,
    )

__version__ = "0.8.0"
__all__ = [
    "Encoder",
    "branch_config",
    "continue_run",
    "convert",
    "embed",
    "evaluate",
    "export",
    "forget",
    "load_config",
    "load_encoder",
    "read_metrics",
    "read_results",
    "status",
    "train",
]


def __getattr__(name: str) -> Any:
    """The interface needs PyTorch, which the command line must not wait for."""
    if name not in __all__:
        raise AttributeError(name)
    from ucl_dist import api

    return getattr(api, name)
