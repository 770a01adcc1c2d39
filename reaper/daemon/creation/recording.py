"""Write whose each lock is beside it, and keep that up to date as the processes of its job end."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from reaper.daemon.creation import candidates
from reaper.daemon.creation.candidates import Attribution, Candidate
from reaper.daemon.creation.followed import Followed, remember
from reaper.daemon.creation.lineage import Link
from reaper.gate import reading
from reaper.linux import kernel_locks, machine, snapshots
from reaper.linux.family_tree import FamilyTree
from reaper.model import Contents, Rule
from reaper.owners import creators
from reaper.state import writing
from reaper.state.records import creator_record


class Recorder:
    def __init__(
        self, followed: Followed, tree: FamilyTree | None, on_exit: Callable[[], None], on_record: Callable[[str], None]
    ) -> None:
        self._followed = followed
        self._tree = tree
        self._on_exit = on_exit
        self._on_record = on_record
        self._records: dict[str, str] = {}  # their names, by the lock's path
        self._open: dict[str, tuple[Attribution, dict[str, Any]]] = {}  # and what the record says now

    def forget(self, path: str) -> str | None:
        """Returns the name of its record."""
        self._open.pop(path, None)
        return self._records.pop(path, None)

    def begin(self, path: str, rule: Rule, candidate: Candidate, table: kernel_locks.KernelLockTable) -> None:
        with self._followed.directory_of(path) as (directory, name):
            pin, contents = reading.read(directory, name, rule)
            with pin:
                ownerless = isinstance(contents, Contents) and creators.wants_creator(contents, rule)
                if not ownerless or not candidate.handle or snapshots.handle_of(pin.fd) != candidate.handle:
                    return
                if table.find(directory, pin.snapshot):
                    writing.write_creator(directory, name, pin.fd, {"kernel_locked": True})
                elif attribution := candidates.attribution(candidate, f"{directory.real}/{name}"):
                    fields = attribution.record()
                    writing.write_creator(directory, name, pin.fd, fields)
                    self._await_exits(path, attribution, fields)
                else:
                    return
            remember(self._records, path, creator_record(name, candidate.handle))
        self._on_record(path)

    def resume(self, path: str) -> None:
        """Take over a job that an earlier daemon followed."""
        with self._followed.pinned(path) as (directory, name, pin):
            found = creators.record_of(directory, name, pin)
        if found is None or self._tree is None or path in self._open:
            return
        fields = found[1].fields
        is_from_here = (fields.get("boot_id"), fields.get("pid_namespace")) == (
            machine.boot_id(),
            machine.pid_namespace(),
        )
        if not is_from_here or fields.get("job_state", "running") != "running":
            return
        with suppress(KeyError, TypeError, ValueError, OverflowError, IndexError), self._tree.guard:
            links = [Link(int(pid), int(ticks)) for pid, ticks in fields["job_processes"]]
            as_recorded = Attribution(links, fields["handle"], works_itself="pid" in fields)
            self._tree.catch_up()
            links = [link._replace(node=self._tree.find(link.pid)) if link.is_running else link for link in links]
            self._await_exits(path, as_recorded._replace(links=links), as_recorded.record())
            remember(self._records, path, found[0])

    def _await_exits(self, path: str, attribution: Attribution, fields: dict[str, Any]) -> None:
        if self._tree is None:
            return
        with self._tree.guard:
            for node in filter(None, (link.node for link in attribution.links)):
                node.on_exit |= {self._on_exit}
        remember(self._open, path, (attribution, fields))

    def bring_up_to_date(self) -> None:
        for path, (attribution, fields) in list(self._open.items()):
            if (latest := attribution.record()) != fields:  # only one of its exits changes it
                with suppress(OSError):
                    self._rewrite(path, attribution.handle, latest)
                    self._open.pop(path, None)

    def _rewrite(self, path: str, handle: str, fields: dict[str, Any]) -> None:
        with self._followed.pinned(path) as (directory, name, pin):
            found = creators.record_of(directory, name, pin)
            if found and found[1].fields["handle"] == handle and not found[1].fields.get("kernel_locked"):
                writing.write_creator(directory, name, pin.fd, fields)
        self._on_record(path)
