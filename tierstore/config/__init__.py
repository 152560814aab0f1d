"""The daemon's settings."""

from tierstore.config.files import load_config, plain, profiles
from tierstore.config.sections import Config
from tierstore.config.values import GIB, format_size, parse_size

__all__ = ["GIB", "Config", "format_size", "load_config", "parse_size", "plain", "profiles"]
