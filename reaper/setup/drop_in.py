"""The one file that `reaper setup` writes. A checksum tells whether someone else has changed it."""

from __future__ import annotations

import json
import os
import re
import tempfile
from collections.abc import Iterable
from zlib import crc32

from reaper.config import ConfigError, files
from reaper.config.keys import FALLBACK
from reaper.setup import SetupError, config_text
from reaper.text import shell_word

NAME = "zz-setup.yaml"  # it is read last, so that the admin's own rules come first
_HEADER = """\
# Made by `reaper setup`, which updates this file when you run it again. It removes a lock only once its whole job
# is proven dead. To change a rule, copy it into another file in this directory, and run `reaper setup` again."""
_CHECKSUM = "# Checksum: "


class DropIn:
    def __init__(self, main_file: str) -> None:
        """Raises SetupError if the file is there, and is not as `reaper setup` left it."""
        self._main_file = main_file
        self.path = os.path.join(os.path.dirname(main_file), files.DROP_INS, NAME)
        self.text = self._read()
        self.rules = config_text.rules_in(self.text)
        hook = re.search(rf"(?m)^{FALLBACK}: (.*)", self.text)
        self.mail_address: str | None = json.loads(hook[1])[-1] if hook else None

    def _read(self) -> str:
        try:
            with open(self.path, encoding="utf-8", errors="replace") as file:
                text = file.read()
        except FileNotFoundError:
            return ""
        if text != _with_checksum(text.rpartition(_CHECKSUM)[0]):
            move = f"mv -i {shell_word(self.path)} {shell_word(os.path.join(os.path.dirname(self.path), 'local.yaml'))}"
            raise SetupError(
                f"{self.path} has been edited, so it is left alone. Keep its rules as your own with `{move}`, "
                "and run this again"
            )
        return text

    def write(self, text: str) -> None:
        """Raises SetupError, with the old file back in place, if the config does not load with the new one."""
        directory = os.path.dirname(self.path)
        os.makedirs(directory, exist_ok=True)
        if not os.path.lexists(self._main_file):  # pip installs none
            _replace(self._main_file, "# The reaper's config. The files in reaper.d add their watches to it.\n")
        _replace(self.path, text)
        try:
            files.load(self._main_file)
        except ConfigError as error:
            if self.text:
                _replace(self.path, self.text)
            else:
                os.unlink(self.path)
            raise SetupError(f"the new config does not load, so it was taken back: {error}") from None


def text_for(rule_lines: Iterable[str], mail_hook: list[str] | None) -> str:
    lines = [_HEADER]
    if mail_hook:
        lines.append(f"{FALLBACK}: {json.dumps(mail_hook, ensure_ascii=False)}")
    return _with_checksum("\n".join([*lines, *rule_lines, "", ""]))


def _with_checksum(text: str) -> str:
    return f"{text}{_CHECKSUM}{crc32(text.encode()):08x}\n"


def _replace(path: str, text: str) -> None:
    """In one step, so that neither a daemon nor a crash can meet half a file. The config skips hidden names."""
    fd, draft = tempfile.mkstemp(dir=os.path.dirname(path), prefix=".setup-")
    try:
        with open(fd, "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fchmod(fd, 0o644)
            os.fsync(fd)
        os.replace(draft, path)
    except OSError as error:
        os.unlink(draft)
        raise SetupError(f"cannot write {path}: {error.strerror}") from None
