import json
import os

from support import put, reaper


def jobs_in(path):
    return list(map(json.loads, reaper("cron", "--json", path, check=True).stdout.splitlines()))


def table(scratch, *commands, schedule="* * * * *"):
    user = "root" if os.geteuid() == 0 else os.environ.get("USER", "nobody")
    return put(scratch / "cron.d/jobs", "".join(f"{schedule} {user} {command}\n" for command in commands))


def script(scratch, code, name=None):
    (scratch / "bin").mkdir(exist_ok=True)
    file = put(
        scratch / "bin" / (name or f"job{len(os.listdir(scratch / 'bin'))}"),
        code if code.startswith("#!") else f"#!/bin/sh\n{code}\n",
    )
    file.chmod(0o755)
    return file
