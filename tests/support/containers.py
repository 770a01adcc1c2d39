"""Containers, as far as the reaper can tell."""

import shlex

from support.processes import children_of, wait_until_collected


def container(spawn, script, name="box", before=":"):
    """Its first process runs the script, and stays."""
    inner = f"hostname {name}; {before}; {script}; echo in; read line"
    return spawn("unshare", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child", "sh", "-c", inner, ready=True)


def as_pid(pid, script):
    return f"echo {pid - 1} > /proc/sys/kernel/ns_last_pid; sh -c {shlex.quote(script + '; echo in; exec sleep 600')}"


def end(box):
    (init,) = children_of(box.pid)
    box.kill()
    box.wait()
    wait_until_collected(init)
