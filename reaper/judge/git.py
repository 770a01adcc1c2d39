"""Is git at work in a repository? Its locks name nobody, and `commit -a` closes them while its editor is open."""

import os

from reaper.judge.sharing import Sharing
from reaper.linux import machine, snapshots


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
    wanted = os.stat(repository_of(directory) or directory)
    for pid in psutil.pids():
        try:
            process = psutil.Process(pid)
            name = process.name()
            if not (name == "git" or name.startswith("git-")) or process.status() == psutil.STATUS_ZOMBIE:
                continue
            cwd = process.cwd()
            # git changes to its work tree, but may have been pointed at any other place too.
            places = [cwd, *(argument.rpartition("=")[2] for argument in process.cmdline()[1:])]
            places += [value for key, value in process.environ().items() if key.startswith("GIT_")]
            if any(_leads_to(wanted, f"/proc/{pid}/root", os.path.join(cwd, place)) for place in places):
                return f"git (PID {pid}) is at work in this repository"
        except psutil.NoSuchProcess:
            continue
        except psutil.AccessDenied:
            return f"git (PID {pid}) is running, and the reaper may not see where"
    return ""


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
    try:
        fd = os.open(work_tree, os.O_PATH | os.O_DIRECTORY)
        try:
            content = snapshots.take(fd, ".git", snapshots.single_link, limit=snapshots.MAX_ENTRY_BYTES).content
        finally:
            os.close(fd)
    except OSError:
        return None
    return os.fsdecode(content[7:].strip()) if content.startswith(b"gitdir:") and b"\0" not in content else None
