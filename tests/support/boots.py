"""A boot, staged in namespaces."""

import shlex
import sys

from reaper.hosts import CLOCK_SLACK
from reaper.linux import machine

PAST_THE_SLACK = CLOCK_SLACK + 1.5


def booted(init, uptime=0, kernel="", step=0):
    """The reaper, after two shell scripts and a clock step. New mounts and an uptime are all it sees of a boot."""
    mounts = "mount -t proc proc /proc; mount -t tmpfs tmpfs /sys; mount -t tmpfs tmpfs /dev; mknod /dev/null c 1 3"
    script = shlex.quote(f'{mounts}\n{init}\n"$@"')
    stepped = f"import time; real = time.time; time.time = lambda: real() + {step}; import reaper.__main__"
    return [
        *("unshare", "--pid", "--fork", "--mount", "--kill-child", "--time"),
        f"--boottime={uptime - int(machine.uptime())}",
        *("sh", "-c", f'{kernel}\nexec setsid sh -c {script} sh "$@"', "sh", sys.executable, "-c", stepped),
    ]
