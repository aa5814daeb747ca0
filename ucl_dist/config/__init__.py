"""The typed config, and how presets, files and overrides add up to one. It knows no method's name."""

from ucl_dist.config.schema import Config, Options, Section

__all__ = ["Config", "Options", "Section"]
