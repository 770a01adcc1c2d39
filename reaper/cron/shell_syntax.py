"""Split shell code into simple commands. Words stay as they are written, and nothing is expanded here."""

from __future__ import annotations

import re

from reaper.compat import NamedTuple

_PLAIN_CHARACTER = r"""[^\s;&|()<>'"`$\\]"""
_QUOTED_OR_DOLLAR = r"""\$(?![({])|'[^']*'|"[^"`$\\]*(?:\$(?![({])[^"`$\\]*)*\""""
_END_OF_WORD = r"[\s;&|()<>]"
# A word without `$(`, `${`, a backtick or an escape.
_SIMPLE_WORD = (
    rf"(?!{_END_OF_WORD}){_PLAIN_CHARACTER}*(?:(?:{_QUOTED_OR_DOLLAR}){_PLAIN_CHARACTER}*)*(?={_END_OF_WORD})"
)
_TOKEN = re.compile(
    r"[ \t]*(?:(?P<skip>\r|\\\n|#[^\n]*)"
    r"|(?P<redirect>(?:[0-9]+|\{\w+\}|&)?(?:<<<|<<-?|>>|>\||<>|[<>]&|[<>]))"
    r"|(?P<operator>&&|\|\||;;|[;&|()\n])"
    rf"|(?P<word>{_SIMPLE_WORD})"
    r"|)"  # an empty match leaves the word to _end_of_word
)
_PLAIN = re.compile(f"{_PLAIN_CHARACTER}+")
_FD_PREFIX = re.compile("^[^<>]*")
_CLOSERS = {"'": "'", '"': '"', "`": "`", "$(": ")", "${": "}", "(": ")"}
_MARK = re.compile(r"""\\.|\$[({]|['"`()}]""", re.DOTALL)
_KEYWORDS = {"if", "then", "elif", "else", "fi", "while", "until", "do", "done", "!", "{", "}", "esac"}


class Redirect(NamedTuple):
    fd: str
    operator: str
    target: str


class Command(NamedTuple):
    keywords: list[str]
    words: list[str]
    redirects: list[Redirect]
    then: str  # the operator that follows

    @property
    def first_word(self) -> str:
        return self.words[0] if self.words else ""


def commands_in(code: str) -> list[Command]:
    commands = []
    keywords: list[str] = []
    words: list[str] = []
    redirects: list[Redirect] = []
    open_redirect = ""  # such as `2>`, until its target comes
    here_documents: list[str] = []  # the delimiters of those that begin on the next line
    code += "\n"
    at = 0
    while at < len(code):
        kind, text, at = _next_token(code, at)
        if kind == "word" and open_redirect:
            operator = _FD_PREFIX.sub("", open_redirect)
            redirects.append(Redirect(open_redirect.removesuffix(operator), operator, text))
            if operator in ("<<", "<<-"):
                here_documents.append(text)
            open_redirect = ""
        elif kind == "word" and text in _KEYWORDS and not words:
            keywords.append(text)
        elif kind == "word":
            words.append(text)
        elif kind == "redirect":
            open_redirect = text
        elif kind == "operator":
            if keywords or words or redirects or text != "\n":
                commands.append(Command(keywords, words, redirects, text))
                keywords = []
                words = []
                redirects = []
            open_redirect = ""
            while text == "\n" and here_documents:
                at = _end_of_here_document(code, at, here_documents.pop(0))
    if words:  # a quote was left open
        commands.append(Command(keywords, words, redirects, ""))
    return commands


def _next_token(code: str, at: int) -> tuple[str, str, int]:
    """Return the kind of the token that begins at `at`, which is a group of _TOKEN, its text, and where it ends."""
    token = _TOKEN.match(code, at)
    assert token
    if kind := token.lastgroup:
        return kind, token[kind], token.end()
    end = _end_of_word(code, token.end())
    return "word", code[token.end() : end], end


def _end_of_here_document(code: str, at: int, word: str) -> int:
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
    """Return the offset just past the quoted text or the substitution that begins at `at`."""
    opened: list[str] = []
    while mark := _MARK.search(code, at):
        text = mark[0]
        at = mark.end()
        inside = opened[-1] if opened else ""
        if inside and text == _CLOSERS[inside]:
            opened.pop()
        elif text == "'" and inside not in ('"', "${"):
            closing = code.find("'", at)
            at = len(code) if closing < 0 else closing + 1
        elif text in _CLOSERS and text != "'" and (text != "(" or inside in ("$(", "(")):
            opened.append(text)
        if not opened:
            return at
    return len(code)
