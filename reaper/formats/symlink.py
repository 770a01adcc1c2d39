"""A symlink whose target names the owner. The target is read, never followed."""

import re

from reaper.formats.fields import HOST, PID, Sample, as_pid
from reaper.model import Contents, Kind

_LAYOUTS = (
    rf"{HOST}(?:/(?P<namespace>[0-9a-f]{{1,16}}))?:{PID}",  # Mercurial
    rf"[^@/]+@{HOST}\.{PID}(?::[0-9]+)?",  # Emacs
)
# Any link to `release-2024` or `7` would fit these, so they need the admin's word or Chromium's name.
_LOOSE_LAYOUTS = (rf"{HOST}-{PID}", PID)


def parse(sample: Sample) -> Contents | None:
    if sample.snapshot.kind is not Kind.SYMLINK:
        return None
    target = sample.snapshot.content.decode(errors="replace")
    for layout in _LAYOUTS + (_LOOSE_LAYOUTS if sample.declared or sample.name == "SingletonLock" else ()):
        if found := re.fullmatch(layout, target):
            fields = found.groupdict()
            namespace = int(fields["namespace"], 16) if fields.get("namespace") else None
            return Contents("symlink", as_pid(fields["pid"]), fields.get("host"), pid_namespace=namespace)
    return None
