"""The mount table, and which of its file systems other hosts can write to."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache

from reaper.compat import NamedTuple
from reaper.linux import machine, samba, symlinks

# Any other may be a cluster's, and nobody can tell where a FUSE file system keeps its files.
_LOCAL_NAMES = """ext2 ext3 ext4 xfs btrfs f2fs zfs bcachefs jfs reiserfs nilfs2 tmpfs ramfs devtmpfs rootfs overlay
    aufs ecryptfs vfat msdos exfat ntfs ntfs3 fuseblk hfs hfsplus ubifs jffs2 squashfs erofs iso9660 udf"""
_KERNEL_NAMES = """proc sysfs devpts mqueue cgroup cgroup2 securityfs debugfs tracefs pstore bpf configfs fusectl
    hugetlbfs binfmt_misc efivarfs selinuxfs nsfs rpc_pipefs nfsd fuse.lxcfs"""
_LOCAL_TYPES = frozenset(_LOCAL_NAMES.split())
KERNEL_TYPES = frozenset(_KERNEL_NAMES.split())

Origin = tuple[int, str]  # a device and a path within its file system: the same through every mount of it


class Mount(NamedTuple):
    device: int
    point: str
    type: str
    root: str = "/"  # the part of the file system that is mounted
    options: str = ""  # an overlay's

    @property
    def network(self) -> bool:
        return self.type not in _LOCAL_TYPES

    @property
    def is_smb(self) -> bool:
        return self.type in ("cifs", "smb3")

    def origin_of(self, real_path: str) -> Origin:
        return self.device, _moved(real_path, self.point, self.root)


def table(pid: int | str = "self") -> Mapping[int, Mount]:
    return _parsed(machine.read(f"/proc/{pid}/mountinfo"))


@lru_cache(maxsize=2)  # ours and one other; ours is read before each reap, and seldom changes
def _parsed(mountinfo: bytes) -> Mapping[int, Mount]:
    mounts = {}
    for line in mountinfo.split(b"\n")[:-1]:
        fields = line.split(b" ")
        device = os.makedev(*map(int, fields[2].split(b":")))
        kind = fields[fields.index(b"-", 6) + 1].decode(errors="replace")
        mounts[int(fields[0])] = Mount(
            device, _unescape(fields[4]), kind, _unescape(fields[3]), _unescape(fields[-1]) if kind == "overlay" else ""
        )
    return mounts


def may_hang(mounts: Iterable[Mount]) -> set[str]:
    return {mount.point for mount in mounts if mount.network} - {"/"}


def origin(real_path: str, mounts: Iterable[Mount]) -> Origin:
    above = [mount for mount in mounts if is_within(real_path, mount.point)]
    return max(reversed(above), key=lambda mount: len(mount.point)).origin_of(real_path) if above else (0, real_path)


def is_in_a_private_tmp(path: str) -> bool:
    """Whether systemd's PrivateTmp shows us another directory there than the rest of the host sees."""
    top = next((top for top in ("/tmp", "/var/tmp") if is_within(path, top)), None)
    if top is None:
        return False
    ours = table().values()
    if origin(path, ours)[0] != origin(top, ours)[0]:
        return False
    if "/systemd-private-" in origin(top, ours)[1]:
        return True
    try:  # `PrivateTmp=disconnected` is a tmpfs of its own
        is_a_service = "INVOCATION_ID" in os.environ
        return is_a_service and origin(top, ours) != origin(top, table(1).values())
    except OSError:
        return False


def paths_to(place: Origin, mounts: Iterable[Mount]) -> list[str]:
    """One through each mount that shows this directory."""
    device, inside = place
    showing = [mount for mount in mounts if mount.device == device and is_within(inside, mount.root)]
    return [_moved(inside, mount.root, mount.point) for mount in showing]


def _moved(path: str, old_top: str, new_top: str) -> str:
    return new_top.rstrip("/") + path.removeprefix(old_top.rstrip("/")).rstrip("/") or "/"


def mount_id(fd: int) -> int:
    """Unlike st_dev, this also tells a bind mount from its parent."""
    return int(machine.read(f"/proc/self/fdinfo/{fd}").partition(b"mnt_id:")[2].split()[0])


def is_exported(real_path: str) -> bool:
    """Whether this host serves the directory, or a part of it, to others."""
    return is_exported_by_nfs(real_path) or _is_shared_by_samba(real_path)


def _is_shared_by_samba(real_path: str) -> bool:
    shares = samba.writable_directories()
    if not shares:
        return False
    hangs = may_hang(table().values())
    return _overlaps_any(real_path, [symlinks.resolve(share, hangs)[0] for share in shares])


def is_exported_by_nfs(real_path: str) -> bool:
    try:
        lines = machine.read("/var/lib/nfs/etab").splitlines()
    except FileNotFoundError:
        return False
    except OSError:
        return True
    return _overlaps_any(real_path, [_unescape(line.split()[0]) for line in lines if line.strip()])


def _overlaps_any(real_path: str, exports: list[str]) -> bool:
    if not exports:
        return False
    mounts = table().values()
    device, inside = origin(real_path, mounts)
    # Through a bind mount, the same directory may have another name, or lie below an export.
    offered = [origin(export, mounts) for export in exports]
    offered += [(m.device, m.root) for m in mounts if any(is_within(m.point, export) for export in exports)]
    by_name = any(_overlap(real_path, export) for export in exports)
    return by_name or any(device == other and _overlap(inside, path) for other, path in offered)


def may_reach(pid: int, place: Origin) -> bool:
    """False only if that process has no mount that could lead to this directory."""
    try:
        mounts = table(pid).values()
    except OSError:
        return True
    device, inside = place
    for mount in mounts:
        upper = mount.options.partition("upperdir=")[2].partition(",")[0]
        if (mount.network and mount.type not in KERNEL_TYPES) or mount.type in ("aufs", "ecryptfs"):
            return True  # it may pass this directory on
        if (mount.device == device and _overlap(inside, mount.root)) or (
            upper and f"/{os.path.basename(upper)}/" in f"{inside}/"
        ):
            return True
    return not any(mount.point == "/" for mount in mounts)  # a chroot's own mount is not listed


def _overlap(one: str, other: str) -> bool:
    return is_within(one, other) or is_within(other, one)


def is_within(path: str, directory: str) -> bool:
    return f"{path}/".startswith(directory.rstrip("/") + "/")


def _unescape(field: bytes) -> str:
    if b"\\" in field:
        field = re.sub(rb"\\([0-3][0-7]{2})", lambda octal: bytes([int(octal[1], 8)]), field)
    return os.fsdecode(field)
