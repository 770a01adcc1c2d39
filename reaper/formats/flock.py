"""A file that only carries a kernel lock. Unlinking one would let two holders in."""

import re

from reaper.formats.fields import Sample
from reaper.lock import Record


def parse(sample: Sample) -> Record | None:
    if sample.declared or (sample.blank and re.fullmatch(r"sf\..+\.([^.]{7}|[0-9a-f]{64})\.lock", sample.name)):
        return Record("flock")
    return None
