"""Split shell code into simple commands. Words stay as they are written, and nothing is expanded here."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

_SIMPLE_WORD = r"""(?:[^\s;&|()<>'"`$\\]|\$(?![({])|'[^']*'|"(?:[^"`$\\]|\$(?![({]))*")+(?=[\s;&|()<>])"""
_TOKEN = re.compile(
    r"[ \t]*(?:(?P<skip>\r|\\\n|#[^\n]*)"
    r"|(?P<redirect>(?:[0-9]+|\{\w+\}|&)?(?:<<<|<<-?|>>|>\||<>|[<>]&|[<>]))"
    r"|(?P<operator>&&|\|\||;;|[;&|()\n])"
    rf"|(?P<word>{_SIMPLE_WORD})"
    r"|(?P<blank>))"  # before a word with a substitution in it
)
_PLAIN = re.compile(r"""[^\s;&|()<>'"`$\\]+""")
_CLOSERS = {"'": "'", '"': '"', "`": "`", "$(": ")", "${": "}", "(": ")"}
_MARK = re.compile(r"""\\.|\$[({]|['"`()}]""", re.DOTALL)
KEYWORDS = {"if", "then", "elif", "else", "fi", "while", "until", "do", "done", "!", "{", "}", "esac"}


class Redirect(NamedTuple):
    fd: str
    operator: str
    target: str


class Command(NamedTuple):
    keywords: list[str]
    words: list[str]
    redirects: list[Redirect]
    then: str  # the operator that follows


def commands_in(code: str) -> list[Command]:
    found, at, here_documents = [], 0, list[str]()
    keywords, words, redirects, pending = list[str](), list[str](), list[Redirect](), ""
    code += "\n"
    while at < len(code):
        token = _TOKEN.match(code, at)
        kind, end = (token.lastgroup, token.end()) if token and token[0] else ("word", _end_of_word(code, at))
        text, at = code[at:end].lstrip(" \t"), end
        if kind == "word" and pending:
            operator = re.sub("^[^<>]*", "", pending)
            redirects.append(Redirect(pending.removesuffix(operator), operator, text))
            if operator in ("<<", "<<-"):
                here_documents.append(text)
            pending = ""
        elif kind == "word":
            (keywords if text in KEYWORDS and not words else words).append(text)
        elif kind == "redirect":
            pending = text
        elif kind == "operator":
            if keywords or words or redirects or text != "\n":
                found.append(Command(keywords, words, redirects, text))
                keywords, words, redirects = [], [], []
            pending = ""
            while text == "\n" and here_documents:
                at = _past_the_here_document(code, at, here_documents.pop(0))
    return [*found, Command(keywords, words, redirects, "")] if words else found  # a quote was left open


def function_named_by(command: Command) -> str:
    """If it begins the definition of one."""
    if command.words[:1] == ["function"]:
        return "".join(command.words[1:2])
    if len(command.words) != 1 or command.then != "(":
        return ""
    is_an_array = "=" in command.words[0]  # as in `names=(a b)`
    return "" if is_an_array else command.words[0]


def without_unused_functions(commands: list[Command]) -> list[Command]:
    """A library may have one that takes a lock."""
    if not any(map(function_named_by, commands)):
        return commands
    mentions = Counter(re.findall(r"[\w.:-]+", " ".join(word for command in commands for word in command.words)))
    kept, depth = [], None  # of the braces in an unused one
    for command in commands:
        if depth is None and mentions[function_named_by(command)] == 1:
            depth = 0
        if depth is None:
            kept.append(command)
            continue
        depth += command.keywords.count("{") + command.words.count("{") - command.keywords.count("}")
        if depth <= 0 and "}" in command.keywords:
            depth = None
    return kept if depth is None else commands  # its body was not in braces


def _past_the_here_document(code: str, at: int, word: str) -> int:
    last_line = re.escape(re.sub("['\"\\\\]", "", word))
    found = re.compile(f"(?m)^\t*{last_line}\r?$").search(code, at)
    return found.end() if found else len(code)


def _end_of_word(code: str, at: int) -> int:
    start = at
    while at < len(code):
        if plain := _PLAIN.match(code, at):
            at = plain.end()
        elif code[at] == "\\":
            at += 2
        elif code[at] in "'\"`" or code[at : at + 2] in ("$(", "${"):
            at = end_of_group(code, at)
        elif code[at] == "$":
            at += 1
        else:
            break
    return max(at, start + 1)


def end_of_group(code: str, at: int) -> int:
    """Just past the quotes or the substitution that begin there."""
    opened: list[str] = []
    while mark := _MARK.search(code, at):
        text, at, inside = mark[0], mark.end(), opened[-1] if opened else ""
        if inside and text == _CLOSERS[inside]:
            opened.pop()
        elif text == "'" and inside not in ('"', "${"):
            at = code.find("'", at) + 1 or len(code)
        elif text in _CLOSERS and text != "'" and (text != "(" or inside in ("$(", "(")):
            opened.append(text)
        if not opened:
            return at
    return len(code)
