"""`reaper setup` and `--suggest`: from the jobs and locks of this machine to a config, and to a daemon that runs it.

suggestions    the one source of rules, which joins those of the next two modules
job_rules      for a lock that a cron job's script shows; `workers` tells which jobs are not meant to end
found_rules    for a file that only a scan has found, which is never declared a lock
other_rules    keeps the new rules out of the way of those that the config has already
config_text    writes rules as YAML, and `drop_in` keeps that in the file of `reaper setup`
summary        says what will be watched, and `service` starts or reloads the unit
mail           the `on_problem` hook of `--mail`
"""


class SetupError(Exception):
    """The message says what went wrong, and what to do about it."""
