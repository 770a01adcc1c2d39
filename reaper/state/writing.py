"""Write one of the reaper's own files. It appears whole or not at all."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from reaper.linux.directory import Directory
from reaper.state import own_files, tokens
from reaper.state.own_files import NEW


def write(directory: Directory, name: str, fields: Mapping[str, object]) -> float:
    """Returns the file server's time."""
    kind = own_files.kind_of(name)
    return replace_file(directory.fd, name, _content(fields), durable=kind is None or kind.durable)


def create(directory: Directory, name: str, fields: Mapping[str, object]) -> None:
    """Unless it is there already."""
    if not directory.lstat(name):
        with new_file(directory.fd, _content(fields)) as (temporary, _), suppress(FileExistsError):
            os.link(temporary, name, src_dir_fd=directory.fd, dst_dir_fd=directory.fd)


def delete(directory: Directory, name: str) -> bool:
    """Returns whether it was there."""
    try:
        os.unlink(name, dir_fd=directory.fd)
    except FileNotFoundError:
        return False
    return True


def _content(fields: Mapping[str, object]) -> bytes:
    import json

    return json.dumps({"version": own_files.FORMAT_VERSION, **fields}).encode() + b"\n"


@contextmanager
def new_file(dir_fd: int, content: bytes, durable: bool = False) -> Iterator[tuple[str, float]]:
    """A complete file under a temporary name, and the file server's time when it was written."""
    with tokens.in_use() as token:
        name = NEW.name_for(token)
        fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=dir_fd)
        try:
            with open(fd, "wb") as file:
                file.write(content)
                file.flush()
                with suppress(PermissionError):  # some file systems have no modes
                    os.fchmod(fd, 0o644)  # reapers of other users must be able to read it
                if durable:
                    os.fsync(fd)
                now = os.fstat(fd).st_mtime
            yield name, now
        finally:
            with suppress(FileNotFoundError):
                os.unlink(name, dir_fd=dir_fd)


def replace_file(dir_fd: int, name: str, content: bytes, durable: bool = False) -> float:
    with new_file(dir_fd, content, durable) as (temporary, now):
        os.rename(temporary, name, src_dir_fd=dir_fd, dst_dir_fd=dir_fd)
    return now


def server_time(dir_fd: int) -> float:
    with new_file(dir_fd, b"") as (_, now):
        return now
