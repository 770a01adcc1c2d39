"""Is git at work in a repository? Its locks name nobody, and `commit -a` closes them while its editor is open."""

from __future__ import annotations

import os
import re

from reaper.hosts import Sharing
from reaper.linux import machine, mounts, snapshots


def repository_of(directory: str) -> str | None:
    """The git directory that holds `directory`. For a worktree's part of it, that is the common one."""
    while True:
        if os.path.isfile(f"{directory}/HEAD") and os.path.isdir(f"{directory}/objects"):
            return directory
        if directory == "/":
            return None
        directory = os.path.dirname(directory)


def work_in(directory: str, sharing: Sharing) -> str:
    """Who works there or why we cannot tell, or "" if surely nobody does."""
    import psutil

    if sharing.shared:
        return "git may be at work on another host; if only this one runs git here, say `shared: false`"
    if machine.in_container() and not sharing.declared_local:
        return "git may be at work outside this container; if it never is, say `shared: false`"
    if not machine.sees_all_processes():
        return "/proc hides other users' processes, and one of them may be git"
    repository = repository_of(directory) or directory
    wanted = os.stat(repository)
    work_tree = _configured_work_tree(repository)
    for pid in psutil.pids():
        try:
            process = psutil.Process(pid)
            name = process.name()
            if not (name == "git" or name.startswith("git-")) or process.status() == psutil.STATUS_ZOMBIE:
                continue
            cwd = process.cwd()
            arguments = process.cmdline()[1:]
            environment = process.environ()
            # git changes to its work tree, but may have been pointed at any other place too.
            places = [cwd, *(argument.rpartition("=")[2] for argument in arguments)]
            places += [value for key, value in environment.items() if key.startswith("GIT_")]
            if work_tree and mounts.is_within(cwd, work_tree):
                places.append(repository)
            if any(_leads_to(wanted, f"/proc/{pid}/root", os.path.join(cwd, place)) for place in places):
                return f"git (PID {pid}) is at work in this repository"
            git_dir = _option("git-dir", arguments, environment)
            if _option("work-tree", arguments, environment) and not git_dir.startswith("/"):
                return (
                    f"git (PID {pid}) has left the directory that it was started in, and may be using this repository"
                )
        except psutil.NoSuchProcess:
            continue
        except psutil.AccessDenied:
            return f"git (PID {pid}) is running, and the reaper may not see where"
    return ""


def _option(name: str, arguments: list[str], environment: dict[str, str]) -> str:
    for argument, following in zip(arguments, [*arguments[1:], ""]):
        if argument.partition("=")[0] == f"--{name}":
            return argument.partition("=")[2] or following
    return environment.get("GIT_" + name.removeprefix("git-").upper().replace("-", "_"), "")


def _configured_work_tree(repository: str) -> str | None:
    """With core.worktree, nothing in the work tree leads back to the repository."""
    found = re.search(rb'(?im)^[ \t]*worktree[ \t]*=[ \t]*"?([^"\0\r\n]+)', _read(repository, "config"))
    return os.path.realpath(os.path.join(repository, os.fsdecode(found[1].strip()))) if found else None


def _leads_to(repository: os.stat_result, root: str, path: str, follow: bool = True) -> bool:
    """Whether a path of a process with this root lies in the repository or in one of its work trees."""
    path = os.path.normpath(path)
    while True:
        for candidate in (root + path, f"{root}{path}/.git"):
            try:
                if os.path.samestat(os.stat(candidate), repository):
                    return True
            except OSError:
                continue
        linked = _linked_directory(root + path) if follow else None
        if linked and _leads_to(repository, root, os.path.join(path, linked), follow=False):
            return True
        if path == os.path.dirname(path):
            return False
        path = os.path.dirname(path)


def _linked_directory(work_tree: str) -> str | None:
    """In a linked worktree or a submodule, `.git` is a file that names the real one."""
    content = _read(work_tree, ".git")
    return os.fsdecode(content[7:].strip()) if content.startswith(b"gitdir:") and b"\0" not in content else None


def _read(directory: str, name: str) -> bytes:
    try:
        fd = os.open(directory, os.O_PATH | os.O_DIRECTORY)
        try:
            return snapshots.take(fd, name, snapshots.any_links, limit=snapshots.MAX_BYTES - 1).content
        finally:
            os.close(fd)
    except OSError:
        return b""
