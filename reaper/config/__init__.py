"""From YAML or flags to a Config."""

DEFAULT_FILE = "/etc/reaper/reaper.yaml"


class ConfigError(Exception):
    """The message names the file and, where there is one, the line and the key."""
