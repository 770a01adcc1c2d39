"""`reaper check`: is the config right, and can this process do its job here? It writes nothing."""

from __future__ import annotations

from reaper.cli import check_host, check_watch, options
from reaper.cli.check_host import ERROR, Remark
from reaper.cli.parsing import Parser
from reaper.config import paths
from reaper.linux.directory import Directory
from reaper.model import Config
from reaper.status.lock_status import LockStatus
from reaper.sweep.once import SweepOnce
from reaper.sweep.walk import Access, Sweep
from reaper.text import printable

_EXAMPLES = """\
example:
  reaper check --syntax-only -c /etc/reaper/reaper.d/myapp.yaml

exit status: 0 fine or only warnings, 1 something will not work, 2 the config is wrong"""


def parser() -> Parser:
    usage = "reaper check [--syntax-only] [-c FILE | -w DIR ...]"
    parser = Parser("check", usage, "Checks the config, then whether this process can do its job here.", _EXAMPLES)
    parser.add_argument("--syntax-only", action="store_true", help="only read the config, which may be a lone drop-in")
    options.add_to(parser)
    return parser


def main(arguments: list[str]) -> int:
    command = parser()
    args = command.parse_args(arguments)
    config = options.written_or_exit(command, args, needs_watches=False)
    if args.syntax_only:
        return 0
    config = paths.expanded(config, args.timeout)
    sections = {"this host": list(check_host.remarks(config)), **_remarks_by_watch(config, args.timeout)}
    for title, remarks in sections.items():
        print(printable(title))
        for severity, remark in remarks:
            print(f"  {severity:<9}{printable(remark)}")
    return int(any(severity == ERROR for remarks in sections.values() for severity, _ in remarks))


def _remarks_by_watch(config: Config, timeout: float) -> dict[str, list[Remark]]:
    roots: dict[str, Directory] = {}
    on_the_roots: dict[str, list[Remark]] = {}

    def look_at_the_root(sweep: Sweep) -> None:
        roots[sweep.visit.watch.path] = sweep.visit.root
        on_the_roots[sweep.visit.watch.path] = list(check_watch.on_its_directory(sweep.visit))

    once = SweepOnce(config, Access.READ, timeout, on_swept=look_at_the_root)
    locks: dict[str, list[LockStatus]] = {watch.path: [] for watch in config.watches}
    for path, batch in once.run():
        locks[path] += batch
    remarks = {}
    for watch in config.watches:
        status = once.watches.get(watch.path)
        if status and status.unreadable:
            remarks[watch.path] = [(ERROR, status.unreadable)]
        elif status:
            on_its_locks = check_watch.on_its_locks(watch, roots[watch.path], status, locks[watch.path])
            remarks[watch.path] = [*on_the_roots[watch.path], *on_its_locks]
    return remarks
