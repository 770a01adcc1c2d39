"""usage: python packaging/generate.py DIR

Writes the man pages, the completion and the config's JSON Schema below DIR, from the parsers and the table of keys, and
the list of files to audit, from the gate's imports.
"""

from __future__ import annotations

import argparse
import json
import re
import sys
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

import grimp

from reaper import formats
from reaper.cli.parsing import COMMANDS
from reaper.config.keys import FALLBACK, FALLBACK_KEY, GLOBAL_KEYS, MAX_DEPTH, RULE_KEYS, Key
from reaper.model import DEFAULT_FILE

NOTICE = "Made by `make generated`; do not edit."
PARSERS: dict[str, argparse.ArgumentParser] = {
    name: import_module(f"reaper.cli.{name or 'watch'}").parser() for name in ("", *COMMANDS)
}
TOP_LEVEL_KEYS = {**GLOBAL_KEYS, FALLBACK: FALLBACK_KEY}
FORMATS = ["auto", *formats.PARSERS]
PATH = "an absolute path: a directory or a single lock file, with wildcards if you like"
WATCH = "paths, or rules that start with path; for each name, the first rule that fits wins"
DEFAULTS = "keys of a rule that apply to all rules"
_TAKEN_ON_TRUST = {
    "The rule for a name": "config cli.options watches.rules watches.real_paths run.obstacle",
    "The directory, and the nominations for it": "sweep.walk sweep.batch sweep.nominating",
    "The time, and the names of other hosts' beacons": "watches.visit sweep.beacon",
    "What the daemon has seen over time": ("watches.tracked_locks daemon.worker daemon.agenda daemon.kernel_events"),
    "Who made a lock, and which names are those of locks": (
        "daemon.creators linux.fanotify daemon.file_events daemon.inotify state.creator_records_writer"
    ),
    "The notes on jobs that commands share": "state.job_notes_writer sweep.quick_look",
    "That pauses, beacons and the records of flock files and reaps are kept": (
        "state.writing state.tidying sweep.flock_files cli.pause cli.resume"
    ),
    "That `before_reap` has succeeded": "sweep.before_reap state.hook_lock hooks",
    "That a reap has been logged": "sweep.reap_log status.journal_fields journal",
    "An administrator's order": "cli.clear cli.clear_host cli.one_lock",
    "That a job lets go of its own lock": "run.lease",
}
TAKEN_ON_TRUST = {what: [f"reaper.{name}" for name in names.split()] for what, names in _TAKEN_ON_TRUST.items()}


def roff(text: str) -> str:
    return re.sub(r"(?m)^(?=[.'])", r"\\&", text.replace("\\", r"\e").replace("-", r"\-"))


def item(title: str, text: str) -> str:
    return f".TP\n\\fB{roff(title)}\\fR\n{roff(text)}"


def verbatim(text: str) -> str:
    return f".PP\n.nf\n{roff(text)}\n.fi"


def options_of(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    return [action for action in parser._actions if action.help != argparse.SUPPRESS and action.dest != "help"]


def command_page() -> Iterator[str]:
    yield f'.\\" {NOTICE}\n.TH REAPER 1 "" lock-reaper'
    yield ".SH NAME\nreaper \\- remove the locks of dead jobs, and no others"
    yield ".SH SYNOPSIS\n" + verbatim(re.sub(r"(?m)^ *(.*?)(?:   .*)?$", r"\1", PARSERS[""].usage or ""))
    common = {(*action.option_strings, action.help) for action in options_of(PARSERS[""])}
    for name, parser in PARSERS.items():
        yield f".SH {f'REAPER {name.upper()}' if name else 'DESCRIPTION'}\n{roff(parser.description or '')}"
        own = [each for each in options_of(parser) if not name or (*each.option_strings, each.help) not in common]
        if name and "--watch" in parser._option_string_actions:
            yield "It also takes the options above that say where to look, and by which rule."
        for action in own:
            yield item(f"{', '.join(action.option_strings)} {action.metavar or ''}".strip(), action.help or "")
        yield verbatim(parser.epilog or "")
    yield ".SH FILES\n" + item(DEFAULT_FILE, "the default config")
    yield item("PAUSE", "in a watched directory or beside the config, stops all reaping")
    yield ".SH SEE ALSO\n\\fBreaper.yaml\\fR(5), \\fBflock\\fR(1), \\fBsystemd\\-tmpfiles\\fR(8)"


def config_page() -> Iterator[str]:
    yield f'.\\" {NOTICE}\n.TH REAPER.YAML 5 "" lock-reaper'
    yield ".SH NAME\nreaper.yaml \\- which directories the reaper watches, and by which rules"
    yield ".SH SYNOPSIS\n" + verbatim(f"{DEFAULT_FILE}\n{Path(DEFAULT_FILE).parent}/reaper.d/*.yaml")
    example = "watch:\n  - /run/lock/myapp\n  - path: /mnt/shared/locks\n    ttl: 30m\n    if_alive: keep"
    yield f".SH EXAMPLE\n{verbatim(example)}"
    yield f".SH TOP-LEVEL KEYS\nDrop-ins take only watch, defaults and {FALLBACK}."
    yield "Durations take ms, s, m, h and d, as in 1h30m."
    yield from (item("watch", WATCH), item("defaults", DEFAULTS))
    yield from (item(f"{name}: {key.metavar}", key.help) for name, key in TOP_LEVEL_KEYS.items())
    yield ".SH KEYS OF A RULE\n" + item("path", PATH)
    yield from (item(f"{name}: {key.metavar}", key.help) for name, key in RULE_KEYS.items())
    yield ".SH SEE ALSO\n\\fBreaper\\fR(1)"


def completion() -> Iterator[str]:
    values = {
        flag: FORMATS if flag == "--format" else str(action.metavar).split("|")
        for parser in PARSERS.values()
        for flag, action in parser._option_string_actions.items()
        if flag == "--format" or "|" in str(action.metavar)
    }
    yield f"# bash completion for reaper(1). {NOTICE}\n_reaper() {{"
    yield "    local word=${COMP_WORDS[COMP_CWORD]} choices=\n    case ${COMP_WORDS[COMP_CWORD - 1]} in"
    yield from (f'        {flag}) choices="{" ".join(words)}" ;;' for flag, words in values.items())
    yield '        --) mapfile -t COMPREPLY < <(compgen -c -- "$word"); return ;;\n    esac'
    yield "    if [[ -z $choices && $word == -* ]]; then\n        case ${COMP_WORDS[1]} in"
    for name in (*COMMANDS, ""):
        flags = " ".join(flag for flag in PARSERS[name]._option_string_actions if flag.startswith("--"))
        yield f'            {name or "*"}) choices="{flags}" ;;'
    yield f'        esac\n    elif [[ $COMP_CWORD == 1 ]]; then\n        choices="{" ".join(COMMANDS)}"\n    fi'
    yield '    mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$word")\n}\ncomplete -o default -F _reaper reaper'


def schema_of(key: Key) -> dict[str, object]:
    switches = {"true": True, "false": False}
    regex = {"type": "object", "properties": {"regex": {"type": "string"}}, "additionalProperties": False}
    by_metavar: dict[str, dict[str, object]] = {
        "DURATION": {"type": ["string", "number"], "pattern": r"^(none|never|([0-9.]+ *[A-Za-z]* *)+)$", "minimum": 0},
        "N/DURATION": {"type": "string", "pattern": "^(none|never|[0-9]+ */.+)$"},
        "N": {"type": "integer", "minimum": 1, "maximum": MAX_DEPTH},
        "FORMAT": {"anyOf": [{"enum": FORMATS}, {"type": "string", "pattern": "^regex:"}, regex]},
    }
    choices = {"enum": [switches.get(word, word) for word in key.metavar.split("|")]}
    one = by_metavar.get(key.metavar) or (choices if "|" in key.metavar else {"type": "string"})
    many = {"type": ["string", "array"], "items": {"type": ["string", "number"]}}
    return {"description": key.help, **(many if key.many else one)}


def schema() -> Iterator[str]:
    def mapping(properties: dict[str, object], **more: object) -> dict[str, object]:
        return {"type": "object", "properties": properties, "additionalProperties": False, **more}

    keys: dict[str, object] = {name: {"$ref": f"#/definitions/{name}"} for name in RULE_KEYS}
    path = {"description": PATH, "type": "string", "pattern": "^/"}
    watch = {"$ref": "#/definitions/watch"}
    top: dict[str, object] = {
        "watch": {"description": WATCH, "anyOf": [{"type": "null"}, watch, {"type": "array", "items": watch}]},
        "defaults": mapping(keys, description=DEFAULTS),
        **{name: schema_of(key) for name, key in TOP_LEVEL_KEYS.items()},
    }
    definitions = {name: schema_of(key) for name, key in RULE_KEYS.items()}
    definitions["watch"] = {"anyOf": [path, mapping({"path": path, **keys}, required=["path"])]}
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "$comment": NOTICE, "title": "reaper.yaml"}
    yield json.dumps({**head, **mapping(top), "definitions": definitions}, indent=1)


def audit() -> Iterator[str]:
    entrance = "reaper.gate.removing"
    graph = grimp.build_graph("reaper", cache_dir=None)
    imported = {entrance, *graph.find_upstream_modules(entrance)}
    imported |= {name.rpartition(".")[0] for name in imported}  # importing a module runs its package
    paths = {name: file_of(name) for name in sorted(imported)}
    top = paths[entrance].parents[1]

    def lines_in(package: str) -> int:
        return sum(path.read_text().count("\n") for name, path in paths.items() if f"{name}.".startswith(package))

    yield f"<!-- {NOTICE} -->"
    yield "# The files to audit\n"
    parsers = lines_in("reaper.formats.")
    rest = lines_in("reaper.") - parsers
    yield "A removal trusts the files on this page, and no others. Start with `gate/verdict.py`.\n"
    yield "## What the gate runs\n"
    yield "These are all that [the gate](gate.md) imports. With blank lines and comments, they come to"
    yield f"about {round(rest, -2):,} lines, and {round(parsers, -2):,} more in the parsers of `formats/`.\n"
    yield "Each file begins with a sentence that says what it is for.\n"
    yield "| Directory | Files |\n|---|---|"
    for directory in sorted({path.parent for path in paths.values()}):
        files = ", ".join(f"`{path.name}`" for path in paths.values() if path.parent == directory)
        yield f"| `{directory.relative_to(top.parent)}/` | {files} |"
    yield "\n## What the gate is told\n"
    yield "The gate proves its grounds for itself, but it must believe these.\n"
    yield "| What | From |\n|---|---|"
    for what, sources in TAKEN_ON_TRUST.items():
        modules = sorted(name for source in sources for name in {source, *graph.find_descendants(source)})
        yield f"| {what} | {', '.join(f'`{file_of(name).relative_to(top)}`' for name in modules)} |"


def file_of(module: str) -> Path:
    return Path(import_module(module).__file__ or "")


FILES = {
    "docs/audit.md": audit,
    "docs/man/reaper.1": command_page,
    "docs/man/reaper.yaml.5": config_page,
    "packaging/completion.bash": completion,
    "config/reaper.schema.json": schema,
}

if __name__ == "__main__":
    for name, lines in FILES.items():
        target = Path(sys.argv[1], name)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text("\n".join([*lines(), ""]))
