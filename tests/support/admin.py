"""An administrator who does just what the reaper prints."""

import json
import os
import re
import shlex

from support import REAPER, put, reaper, run


def scan(directory, *flags, **options):
    found = map(json.loads, reaper("scan", directory, "--json", *flags, check=True, **options).stdout.splitlines())
    return {os.path.relpath(each["path"], directory): each for each in found}


def commands_in(step):
    return re.findall("`([^`]*)`", step.partition(". A rule that frees it")[0])


def paste(command):
    return run("bash", "-c", f'reaper() {{ {shlex.join(REAPER)} "$@"; }}; {command}', input="y\n")


def follow(step, sign_of_the_job, flocks=False):
    """They stop where a check shows the job, which they know by that sign. They also know whether it uses flock."""
    if step.startswith("none") or (flocks and step.startswith("if jobs flock it")):
        return
    for command in commands_in(step):
        if command.startswith(("ps ", "pgrep ")):
            if str(sign_of_the_job) in paste(f"COLUMNS=9999 {command}").stdout:
                return
        elif command.startswith(("reaper clear", "rm ")):
            done = paste(command)
            assert done.returncode == 0, step + done.stderr


def suggested(directory, file, with_the_offers=False):
    text = reaper("scan", "--suggest", directory, check=True).stdout
    return put(file, re.sub(r"(?m)^    #(?=\w+:)", "    ", text) if with_the_offers else text)
