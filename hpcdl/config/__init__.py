"""A training run's settings: TOML in, frozen and validated structures out."""

from hpcdl.config.parsing import SettingError, load_config, parse_table, to_toml
from hpcdl.config.settings import (
    Config,
    Count,
    Device,
    EasgdSettings,
    OptimizerSettings,
    ScheduleSettings,
    Settings,
)

__all__ = [
    "Config",
    "Count",
    "Device",
    "EasgdSettings",
    "OptimizerSettings",
    "ScheduleSettings",
    "SettingError",
    "Settings",
    "load_config",
    "parse_table",
    "to_toml",
]
