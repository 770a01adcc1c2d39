"""The command as pip installs it. Unlike the packages' launcher, pip's cannot tell Python to ignore PYTHONPATH."""

import os
import sys


def main() -> None:
    # Under `reaper run` PYTHONPATH is the job's, whose modules may be named like those that we need. So it goes last.
    from_pythonpath = {os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path}
    sys.path.sort(key=lambda path: path in from_pythonpath)
    from reaper import cli

    cli.main()
