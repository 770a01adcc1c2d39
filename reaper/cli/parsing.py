"""The argument parser that all commands share, with its way of reporting bad usage."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from reaper.text import printable

COMMANDS = ("setup", "cron", "scan", "status", "explain", "clear", "check", "report", "pause", "resume", "run")
_T = TypeVar("_T")


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, usage: str, description: str, examples: str) -> None:
        super().__init__(
            prog=f"reaper {command}".strip(),
            usage=usage,
            description=description,
            epilog=examples,
            allow_abbrev=False,  # or a flag added later could break a script
            formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, max_help_position=30, width=100),
        )
        self._unknown: list[str] = []
        self.on_refusal: Callable[[str], None] = lambda why: None

    def parse_known_args(self, *arguments: Any, **options: Any) -> Any:
        parsed, self._unknown = super().parse_known_args(*arguments, **options)
        return parsed, self._unknown

    def error(self, message: str) -> NoReturn:
        if self._unknown:
            from difflib import get_close_matches

            word = self._unknown[0].partition("=")[0]
            if near := get_close_matches(word, [*self._option_string_actions, *COMMANDS], 1):
                message += f"; did you mean {near[0]}?"
        self.refuse(f"{message} (see `{self.prog} --help`)")

    def refuse(self, message: str) -> NoReturn:
        self.on_refusal(message)
        self.exit(2, f"reaper: {printable(message)}\n")


def explained(parse: Callable[[str], _T]) -> Callable[[str], _T]:
    """Wrap `parse` so that the message of its ValueError reaches the user. argparse would drop it."""

    def checked(text: str) -> _T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked
