"""The command as pip installs it. Unlike the packages' launcher, pip's cannot tell Python to ignore PYTHONPATH."""

import os
import sys


def main() -> None:
    # Under `reaper run` it is meant for the job, whose modules may be named like those that we need.
    the_jobs = {os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path}
    sys.path.sort(key=lambda path: path in the_jobs)
    from reaper import cli

    cli.main()
