"""Programs that are known by the names of their locks, and what each does after a crash.

A name here never widens a rule's `match`. It tells `scan` and `explain` what they see, and it can keep a file.
"""

from __future__ import annotations

import re
from typing import Any

from reaper.formats.fields import PID, Format, Leftover, ParserInput, as_pid
from reaper.formats.generic import symlink
from reaper.model import Contents, FileKind, Reason, Unrecognised

BLOCKS, TAKEN_OVER, NEEDED, KERNEL_LOCK, NO_LOCK = Leftover
_DEPENDENCY_LISTS = (
    "Cargo yarn composer poetry uv pdm pixi Pipfile Gemfile gems flake mix pubspec Podfile Chart deno bun "
    "Berksfile Gopkg glide renv conan paket shard stack.yaml symfony requirements"
)
_NOTES = "v[0-9]-*-*-*-*[0-9]"  # a directory of notes, as state/job_notes.py names it
_DIGEST = "[0-9a-f]" * 32  # in the name of a file of state/store.py
_OWN_FILES = (
    ".reaper.*",
    "PAUSE",
    f"run/reaper/{_NOTES}",
    f"run/reaper/{_NOTES}/*",
    f"shm/reaper-[0-9]*/{_NOTES}",
    f"shm/reaper-[0-9]*/{_NOTES}/*",
    f"problems.{_DIGEST}*",
    f"empty-files.{_DIGEST}*",
    f"known-locks.{_DIGEST}*",
    f"owed-alarms.{_DIGEST}*",
    f"watches-with-problems.{_DIGEST}*",
)


def _row(program: str, leftover: Leftover, names: str, **traits: Any) -> Format:
    return Format(program, names=tuple(names.split()), leftover=leftover, **traits)


def _protected(program: str, leftover: Leftover, names: str, advice: str, unlock: str = "", **traits: Any) -> Format:
    return _row(program, leftover, names, protected=True, advice=advice, unlock=unlock, **traits)


def _empty(program: str, names: str) -> Format:
    """Make the row for an empty file, which is stale once no process of that program is left."""

    def parse(entry: ParserInput) -> Contents | None:
        return Contents(program) if entry.declared and entry.blank else None

    return _row(program, BLOCKS, names, parse=parse, runs_as=program)


def _restic(entry: ParserInput) -> Unrecognised | None:
    encrypted = entry.snapshot.kind is FileKind.FILE and entry.text is None
    return Unrecognised(Reason.PROTECTED, "restic's encrypted lock") if encrypted else None


def _rclone(entry: ParserInput) -> Unrecognised | None:
    """Protect rclone's lock. It holds JSON, or in old releases a PID, and is empty for a moment at each write."""
    text = entry.text or ""
    if not (entry.blank or text.isdecimal() or '"Session"' in text or '"TimeExpires"' in text):
        return None
    renewed = re.search(r'"TimeRenewed": *"([0-9]{4})', text)
    expires = re.search(r'"TimeExpires": *"([0-9]{4})', text)
    # Without --max-lock, the expiry is 200 years off.
    if renewed and expires and int(expires[1]) - int(renewed[1]) <= 100:
        why = "rclone's lock with an expiry; rclone then takes it over, and asks for --resync to mend a cut-off sync"
        return Unrecognised(Reason.PROTECTED, why, blocks=False)
    why = (
        "rclone's lock with no expiry, which after a crash keeps the next sync from spreading half-copied files; "
        "delete any such file, often named *.partial, on both sides before you free it"
    )
    pid = re.search(r'(?:^|"PID": *")([1-9][0-9]{0,6})(?:$|")', text)
    return Unrecognised(Reason.PROTECTED, why, owner=Contents("pid", int(pid[1])) if pid else None)


def _state_of_a_job(entry: ParserInput) -> Unrecognised | None:
    """Protect the reaper's record of a job. Someone's lock may well have such a name, so the content decides."""
    is_ours = re.match(r'\{"version": [0-9]+, "(job|runs|expected)": \{', entry.text or "")
    return Unrecognised(Reason.PROTECTED, "one of the reaper's own files", blocks=False) if is_ours else None


def _mysqlx(entry: ParserInput) -> Contents | None:
    found = re.fullmatch(f"X{PID}", entry.text or "")
    return Contents("pid", as_pid(found["pid"])) if found else None


def _fetchmail(entry: ParserInput) -> Contents | None:
    found = re.fullmatch(rf"{PID}\s+[0-9]+", entry.text or "")  # the second is its interval
    return Contents("pid", as_pid(found["pid"])) if found else None


def _ccache(entry: ParserInput) -> Contents | None:
    target = entry.snapshot.content.decode(errors="replace") if entry.snapshot.kind is FileKind.SYMLINK else ""
    found = re.fullmatch(rf"(?P<host>[\w.-]+)-{PID}-[0-9]{{9,20}}-[0-9]+\.?[0-9]*", target)  # then a thread and a time
    return Contents("symlink", as_pid(found["pid"]), found["host"]) if found else None


STOP_FILE = _protected("stop", NO_LOCK, "", "the file that stops the jobs of `reaper run`; remove it to resume them")

ROWS = (
    _row("rclone", BLOCKS, "*..*.lck", protects=_rclone, unlock="rm {path}", blocks_when_empty=True),
    _empty("pacman", "pacman/db.lck"),
    _empty("unison", "*unison/lk" + "?" * 32),
    _protected(
        "snakemake",
        BLOCKS,
        "[0-9]*.input.lock [0-9]*.output.lock",
        "snakemake's list of files in use",
        "snakemake --unlock",
    ),
    _row("restic", BLOCKS, "locks/" + "?" * 64, protects=_restic, unlock="restic unlock"),
    _protected("svn", BLOCKS, ".svn/wc.db", "Subversion's database", "svn cleanup", query="SELECT 1 FROM wc_lock"),
    _protected(
        "borg",
        BLOCKS,
        "lock.exclusive lock.roster",
        "borg's lock, which borg breaks by itself if its process on the same host has died",
        "borg break-lock",
    ),
    _protected(
        "R", BLOCKS, "00LOCK*", "R's lock for an installation, with any earlier version of the package", "rm -r {path}"
    ),
    _row("play", BLOCKS, "RUNNING_PID"),
    _protected(
        "libreoffice",
        BLOCKS,
        ".~lock.*#",
        "LibreOffice's note of who edits a document; have that user open and close it",
    ),
    _protected(
        "puppet", BLOCKS, "agent_disabled.lock", "the sign that Puppet was disabled on purpose", "puppet agent --enable"
    ),
    _protected(
        "terraform", TAKEN_OVER, "*.tfstate.lock.info", "Terraform's note of its kernel lock, and blocks nobody"
    ),
    _protected("terraform-state", NO_LOCK, "*.tfstate*", "Terraform's state"),
    # Removing these loses data, or hides the crash.
    _protected("editor", NEEDED, ".*.sw[m-p]", "vim's or nano's swap file, which may hold unsaved text", "vim -r"),
    _protected(
        "rdiff-backup",
        NEEDED,
        "current_mirror.*.data",
        "how rdiff-backup learns that a backup was cut short",
        "rdiff-backup regress",
    ),
    _protected(
        "mongodb",
        NEEDED,
        "mongod.lock WiredTiger.lock",
        "how MongoDB learns that it crashed; start mongod, which recovers",
    ),
    _protected(
        "postgresql",
        NEEDED,
        "postmaster.pid .s.PGSQL.*.lock",
        "PostgreSQL's lock, which the server takes over after a crash, but if it is empty the server refuses to start",
        "rm {path}",
        blocks_when_empty=True,
    ),
    _protected(
        "mysqld_safe",
        NEEDED,
        "mysqld.pid mariadb.pid lib/mysql/*.pid",
        "how mysqld_safe learns that the server crashed, and restarts it",
    ),
    _protected(
        "sm-notify",
        NEEDED,
        "sm-notify.pid",
        "how NFS knows that it has told its peers of this boot; if it told them again, they would drop its locks",
    ),
    _protected(
        "init",
        NEEDED,
        "run/lock/subsys*/* var/lock/subsys*/*",
        "the init system's note that a service is running; stop the service instead",
    ),
    _row("dpkg", KERNEL_LOCK, "dpkg/lock dpkg/lock-frontend dpkg/triggers/Lock apt/lists/lock apt/archives/lock"),
    _row("duplicity", KERNEL_LOCK, "duplicity/*/lockfile"),
    _row("mbsync", KERNEL_LOCK, ".mbsyncstate.lock .mbsync/*.lock"),
    _row("offlineimap", KERNEL_LOCK, ".offlineimap/*.lock share/offlineimap/*.lock"),
    _row("micromamba", KERNEL_LOCK, "pkgs/pkgs.lock pkgs/cache/*.lock conda-meta/conda-meta.lock"),
    _row("anacron", KERNEL_LOCK, "spool/anacron/*"),
    _row("logrotate", KERNEL_LOCK, "lib/logrotate/status logrotate.status"),
    _row("rdiff-backup-lock", KERNEL_LOCK, "rdiff-backup-data/lock.yml"),
    _row("gradle", KERNEL_LOCK, ".gradle/*/*.lock"),
    _row("libc", KERNEL_LOCK, "etc/.pwd.lock"),
    # Most of these go by the PID, so they do block if another process has it by then, as after a container's restart.
    _protected("firefox", TAKEN_OVER, ".parentlock", "Firefox's lock, which it takes over when it starts"),
    _row("rsnapshot", TAKEN_OVER, "rsnapshot.pid"),
    _row("nginx", TAKEN_OVER, "nginx.pid"),
    _row("gunicorn", TAKEN_OVER, "gunicorn*.pid gunicorn/*.pid"),
    _row("supervisord", TAKEN_OVER, "supervisord.pid"),
    _row("redis", TAKEN_OVER, "redis*.pid"),
    _row("celery", TAKEN_OVER, "celery*.pid celery/*.pid"),
    _row("fetchmail", TAKEN_OVER, ".fetchmail.pid fetchmail.pid", parse=_fetchmail),
    _row("shadow", TAKEN_OVER, "passwd.lock shadow.lock group.lock gshadow.lock subuid.lock subgid.lock"),
    _row("gnupg-draft", NO_LOCK, ".#lk0x*"),
    _row("gnupg", TAKEN_OVER, ".gnupg*/*.lock"),
    _row("x11", TAKEN_OVER, ".X[0-9]*-lock"),
    _row("ccache", TAKEN_OVER, "*ccache/*/stats.lock", parse=_ccache),
    _row("dnf", TAKEN_OVER, "metadata_lock.pid download_lock.pid rpmdb_lock.pid log_lock.pid"),
    _row("rails", TAKEN_OVER, "tmp/pids/server.pid"),
    _row("chromium", TAKEN_OVER, "SingletonLock", parse=symlink),
    _row("mysql", TAKEN_OVER, "mysql*.sock.lock", parse=_mysqlx, blocks_when_empty=True),
    _row("apache", TAKEN_OVER, "apache2.pid httpd.pid"),
    _row("emacs", TAKEN_OVER, ".#*"),
    _row("mercurial", TAKEN_OVER, ".hg/wlock .hg/store/lock"),
    _protected(
        "nfs", NO_LOCK, ".nfs*", "a deleted file that is still open over NFS; it goes when its last user closes it"
    ),
    _protected("reaper", NO_LOCK, " ".join(_OWN_FILES), "one of the reaper's own files"),
    _row(
        "reaper-state",
        NO_LOCK,
        " ".join(f"{kind}.{_DIGEST} {kind}.{_DIGEST}.[0-9]*" for kind in ("job", "runs", "expected")),
        protects=_state_of_a_job,
    ),
    _protected(
        "dependencies", NO_LOCK, _DEPENDENCY_LISTS.replace(" ", ".lock ") + ".lock", "a dependency list, not a lock"
    ),
)
