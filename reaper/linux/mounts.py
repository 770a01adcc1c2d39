"""The mount table, and which of its file systems other hosts can write to."""

import os
import re
from typing import NamedTuple

from reaper.linux import machine

_NETWORK_TYPES = "nfs nfs4 cifs smb3 ceph glusterfs lustre gfs2 ocfs2 gpfs beegfs afs 9p virtiofs vboxsf fuse"


class Mount(NamedTuple):
    device: int
    point: str
    type: str

    @property
    def network(self) -> bool:
        # Nobody can tell where a FUSE file system keeps its files, so they all count.
        return self.type.partition(".")[0] in _NETWORK_TYPES.split()


def table() -> dict[int, Mount]:
    mounts = {}
    for line in machine.read("/proc/self/mountinfo").split(b"\n")[:-1]:
        fields = line.split(b" ")
        major, minor = fields[2].split(b":")
        kind = fields[fields.index(b"-", 6) + 1].decode(errors="replace")
        mounts[int(fields[0])] = Mount(os.makedev(int(major), int(minor)), _unescape(fields[4]), kind)
    return mounts


def mount_id(fd: int) -> int:
    """Unlike st_dev, this also tells a bind mount from its parent."""
    return int(machine.read(f"/proc/self/fdinfo/{fd}").partition(b"mnt_id:")[2].split()[0])


def is_exported(real_path: str) -> bool:
    """Whether this host's NFS server exports the directory, or a part of it."""
    try:
        lines = machine.read("/var/lib/nfs/etab").splitlines()
    except FileNotFoundError:
        return False
    except OSError:
        return True
    exports = (_unescape(line.split()[0]) for line in lines if line.strip())
    return any(is_within(real_path, export) or is_within(export, real_path) for export in exports)


def is_within(path: str, directory: str) -> bool:
    return f"{path}/".startswith(directory.rstrip("/") + "/")


def _unescape(field: bytes) -> str:
    if b"\\" in field:
        field = re.sub(rb"\\([0-3][0-7]{2})", lambda octal: bytes([int(octal[1], 8)]), field)
    return os.fsdecode(field)
