"""A file that only carries a kernel lock. Unlinking one would let two holders in."""

import re

from reaper.formats.fields import Sample
from reaper.model import Contents


def parse(sample: Sample) -> Contents | None:
    if sample.declared or (sample.blank and re.fullmatch(r"sf\..+\.([^.]{7}|[0-9a-f]{64})\.lock", sample.name)):
        return Contents("flock")
    return None
