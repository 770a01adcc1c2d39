"""git's `*.lock` files: pending data of any size, and no owner."""

from reaper.formats.fields import Sample
from reaper.model import Contents, Kind


def parse(sample: Sample) -> Contents | None:
    snapshot = sample.snapshot
    if not (sample.declared and snapshot.kind is Kind.FILE and snapshot.links == 1 and sample.name.endswith(".lock")):
        return None
    companions = ("packed-refs.new",) if sample.name == "packed-refs.lock" else ()
    return Contents("git", companions=companions, needs_idle_git=True)
