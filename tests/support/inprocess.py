"""The real sweep inside the test's own process, where a fault can be put between any two of its calls."""

from reaper.model import Config, Rule, Watch
from reaper.sweep.walk import Access, Sweep

_unfired = []


def sweep_here(directory, only=None, wait=0, **keys):
    with Sweep(
        Watch(str(directory), (Rule(**keys),)), Config(), Access.WATCH, skips_kernel_locks=True, claim_wait=wait
    ) as sweep:
        outcomes = [outcome for batch in sweep.run(only) for outcome in batch]
    return {o.path.removeprefix(f"{directory}/"): f"{o.action} {o.reason}" for o in outcomes}


def before(monkeypatch, owner, name, action):
    """Do `action` once, just before the next call of `owner.name`. If that call never comes, the test fails."""
    original, fault = getattr(owner, name), [name]
    _unfired.append(fault)

    def patched(*arguments, **options):
        if fault:
            fault.clear()
            action()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, patched)


def check_that_all_faults_fired():
    """Runs after each test. A child process must call it itself."""
    unfired = [name for fault in _unfired for name in fault]
    _unfired.clear()
    assert not unfired, f"never reached: the fault before {unfired}"
