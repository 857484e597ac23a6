"""Configs: a preset, a YAML file and ``key=value`` overrides become checked settings."""

from hushgrad.config.loading import load_config, load_pate_config, presets
from hushgrad.config.pate_schema import PateConfig
from hushgrad.config.schema import Config

__all__ = ["Config", "PateConfig", "load_config", "load_pate_config", "presets"]
