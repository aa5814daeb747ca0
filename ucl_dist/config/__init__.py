"""The typed config, and how presets, files and overrides add up to one."""

from ucl_dist.config.load import load_config
from ucl_dist.config.schema import Config, Options, Section

__all__ = ["Config", "Options", "Section", "load_config"]
