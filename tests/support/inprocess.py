"""The real sweep inside the test's own process, where a fault can be put between any two of its calls."""

from reaper.judge.inspection import Inspector
from reaper.judge.visit import Access, Outages, Visit
from reaper.rules import Config, Rule, Watch
from reaper.sweep.walk import Sweep


def sweep_here(directory, only=None, wait=0, **keys):
    with Visit(Watch(str(directory), (Rule(**keys),)), Config(), Access.SWEEP) as visit:
        sweep = Sweep(Inspector(visit, Outages().regain(visit), quick=True), wait=wait)
        batches = sweep.only(only) if only else sweep.everything()
        return {o.path.removeprefix(f"{directory}/"): f"{o.action} {o.reason}" for batch in batches for o in batch}


def before(monkeypatch, owner, name, action, when=lambda *arguments: True):
    """Do `action` once, just before the first fitting call of `owner.name`."""
    original, pending = getattr(owner, name), [action]

    def patched(*arguments, **options):
        if pending and when(*arguments):
            pending.pop()()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, patched)
