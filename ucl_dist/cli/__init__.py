"""The command line."""

from ucl_dist.cli.arguments import main, parse

__all__ = ["main", "parse"]
