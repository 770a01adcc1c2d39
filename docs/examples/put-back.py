#!/usr/bin/python3
"""Makes a reaped lock again from its journal entry, and never replaces a file.

usage: journalctl --all -o json REAPER_ID=... _UID=0 | put-back.py [DIRECTORY]
"""

import base64
import json
import os
import sys

entry = json.loads(sys.stdin.readline() or sys.exit("no such journal entry"))
files = json.loads(entry["REAPER_REMOVED"])
try:
    os.chdir(sys.argv[1] if sys.argv[1:] else os.path.dirname(entry["REAPER_LOCK"]))
    for file in files:
        name, content = file["name"], base64.b64decode(file["base64"] or "")
        if name.startswith("/") or ".." in name.split("/") or os.path.islink(os.path.dirname(name)):
            sys.exit(f"{name!r} is not in the lock's directory")
        if file["type"] == "symlink":
            os.symlink(content, name)
        elif file["type"] == "link":
            os.link(files[0]["name"], name, follow_symlinks=False)
        elif file["type"] == "directory":
            os.mkdir(name)
        elif file["base64"] is None:
            sys.exit(f"{name!r} was too large for the journal")
        else:
            with open(name, "xb") as made:
                made.write(content)
        if file["type"] != "symlink":
            os.chmod(name, int(file["mode"], 8) & 0o1777)
        if os.geteuid() == 0:
            os.lchown(name, file["uid"], file["gid"])
        print(f"put back {name!r}")
except OSError as error:
    sys.exit(str(error))
