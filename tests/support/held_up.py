"""Hold up one thread of the daemon, while the others go on."""

import sys


def waiting_in(function, hold_up):
    """A daemon that waits in that function while the file exists, and writes to the file to say so."""
    script = f"""import contextlib, os, time, reaper.cli
from reaper.daemon import file_events, history_recorder
def after_a_wait(*arguments, real={function}):
    with contextlib.suppress(FileNotFoundError):
        while True:
            os.truncate('{hold_up}', 1)
            time.sleep(0.01)
    real(*arguments)
{function} = after_a_wait
reaper.cli.main()"""
    return [sys.executable, "-c", script]
