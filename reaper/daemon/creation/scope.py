"""The directories of one watch whose creations are tracked."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from reaper.folder import Folder
from reaper.rules import Rule
from reaper.sweep import rule_for


class Scope:
    def __init__(self, root: str) -> None:
        self._root = root
        self.directories: dict[str, tuple[str, tuple[Rule, ...]]] = {}  # prefix and rules, by handle or NFS path
        self.skew = 0.0  # the file server's clock less ours

    def locate(self, directory: str, name: str) -> tuple[str, Rule] | None:
        prefix, rules = self.directories.get(directory, ("", ()))
        rule = rule_for(rules, name)
        return (prefix + name, rule) if rule and rule.owner == "creator" else None

    @contextmanager
    def folder_of(self, path: str) -> Iterator[tuple[Folder, str]]:
        *parents, name = path.removeprefix(self._root).lstrip("/").split("/")
        with ExitStack() as stack:
            folder = stack.enter_context(Folder.open(self._root))
            for parent in parents:
                child = folder.child(parent)
                if child is None:
                    raise FileNotFoundError(path)
                folder = stack.enter_context(child)
            folder.refresh()
            yield folder, name
