#!/usr/bin/python3
"""Makes a reaped lock again from its journal entry. It never replaces a file, and never follows a link.

usage: journalctl --all -o json REAPER_ID=... _UID=0 | put-back.py [DIRECTORY]
"""

import base64
import json
import os
import sys


def put_back(file, directories, lock):
    parent, _, name = file["name"].rpartition("/")
    where, content = directories[parent], base64.b64decode(file["base64"] or "")
    owner = (file["uid"], file["gid"]) if os.geteuid() == 0 else (-1, -1)
    if file["type"] == "link":
        os.link(lock, name, src_dir_fd=where, dst_dir_fd=where, follow_symlinks=False)
        return
    if file["type"] == "symlink":
        os.symlink(content, name, dir_fd=where)
        os.chown(name, *owner, dir_fd=where, follow_symlinks=False)
        return
    if file["type"] == "directory":
        os.mkdir(name, dir_fd=where)
        fd = directories[name] = os.open(name, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=where)
    elif file["base64"] is None:
        sys.exit(f"the content of {name!r} is not in the journal")
    else:
        fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=where)
        os.write(fd, content)
    os.fchown(fd, *owner)
    os.fchmod(fd, int(file["mode"], 8) & 0o1777)


try:
    entry = json.loads(sys.stdin.readline() or "{}")
    files = json.loads(entry["REAPER_REMOVED"])
    opened = {"": os.open(sys.argv[1] if sys.argv[1:] else os.path.dirname(entry["REAPER_LOCK"]), os.O_DIRECTORY)}
    for each in files:
        put_back(each, opened, files[0]["name"])
        print(f"put back {each['name']!r}")
except (KeyError, TypeError, ValueError):
    sys.exit("the input is not the entry of a reap, as `journalctl --all -o json` prints it")
except OSError as error:
    sys.exit(str(error))
