"""The settings of a training run, read from TOML into validated, immutable structures."""

from hpcdl.config.parsing import (
    ConfigSource,
    SettingError,
    flat_settings,
    load_config,
    parse_table,
    parse_value,
    tables_of,
    to_toml,
)
from hpcdl.config.settings import (
    AugmentSettings,
    BatchSettings,
    CheckpointSettings,
    Config,
    Count,
    CountOrZero,
    DataSettings,
    Device,
    EasgdSettings,
    Fraction,
    LossSettings,
    OptimizerSettings,
    Precision,
    ScheduleSettings,
    Settings,
    SlurmSettings,
    TrainSettings,
    ValidationSettings,
)
