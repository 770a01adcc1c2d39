"""From YAML or flags to a Config."""
