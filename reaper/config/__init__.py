"""Build the configuration from a YAML file or from flags, and check it."""

MAX_BYTES = 256 * 1024  # of one file
MAX_RULES = 1000


class ConfigError(Exception):
    """The message names the file and, where there is one, the line and the key."""
