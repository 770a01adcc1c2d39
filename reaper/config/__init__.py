"""From YAML or flags to a Config."""


class ConfigError(Exception):
    """The message names the file and, where there is one, the line and the key."""
