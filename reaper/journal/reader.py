"""Read our own entries back from the journal. No verdict rests on them, since any user can write one."""

from __future__ import annotations

import os
from collections.abc import Iterator

_PATH = f"{os.environ.get('PATH', '')}:/usr/bin:/bin"


def _journalctl() -> str:
    import shutil

    program = shutil.which("journalctl", path=_PATH)
    if not program:
        raise OSError("there is no journalctl")
    return program


def takes_as_a_time(text: str) -> bool:
    import subprocess

    # With --version, it only reads the options before that.
    return (
        subprocess.run([_journalctl(), f"--since={text}", "--version"], capture_output=True, check=False).returncode
        == 0
    )


def entries(*arguments: str) -> Iterator[dict[str, str]]:
    """Raises OSError if the journal cannot be read."""
    import json
    import subprocess

    command = [_journalctl(), "--quiet", "--no-pager", "--output=json", "SYSLOG_IDENTIFIER=reaper", *arguments]
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as reader:
        for line in reader.stdout or ():
            try:
                fields = json.loads(line).items()
            except (ValueError, AttributeError, RecursionError):  # as when journalctl is killed within a line
                raise OSError("journalctl printed something that is no entry") from None
            yield {name: value for name, value in fields if isinstance(value, str)}
    if reader.returncode:
        raise OSError("journalctl failed; run this as root, or as a member of the group systemd-journal")
