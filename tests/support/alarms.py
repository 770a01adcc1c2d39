"""A hook that notes each alarm, jobs of every kind, and a reaper for which an hour takes seconds."""

import json
import sys
from pathlib import Path
from typing import NamedTuple

from support import put, reaper, run


def hurried(hung_after=2.0, before=""):
    """The reaper, with `hung_after` seconds in place of the hour after which a run is hung."""
    settings = [
        "from reaper.runs import past_runs",
        "from reaper.alarms import outbox",
        f"past_runs.HUNG_AFTER = {hung_after}",
        "outbox.RETRY_DELAYS = (0.0, 0.2, 0.5)",
        before,
        "import reaper.__main__",
    ]
    return [sys.executable, "-c", "\n".join(settings)]


class Alarm(NamedTuple):
    event: str
    problem: str
    name: str  # of the lock or the watch
    cause: str
    why: str
    step: str
    message: str


class Pager:
    """While the file `down` is there, its hook fails."""

    def __init__(self, directory):
        self.down = directory / "down"
        self._heard = put(directory / "heard")
        self.tries = put(directory / "tries")
        fields = "REAPER_EVENT REAPER_PROBLEM name REAPER_CAUSE REAPER_WHY REAPER_NEXT_STEP MESSAGE"
        line = "\t".join(f"${field}" for field in fields.split())
        script = f"""echo >> {self.tries}
            [ -e {self.down} ] && exit 1
            name=${{REAPER_LOCK:-$REAPER_WATCH}}
            printf '%s\\n' "{line}" >> {self._heard}"""
        self.key = f"on_problem: [sh, {put(directory / 'page', script)}]"

    @property
    def alarms(self):
        alarms = (Alarm(*line.split("\t")) for line in self._heard.read_text().split("\n")[:-1])
        return [alarm._replace(name=Path(alarm.name).name) for alarm in alarms]

    def story_of(self, name):
        """Such as ["long-held", "resolved"]."""
        mine = [alarm for alarm in self.alarms if alarm.name == name]
        return ["resolved" if alarm.event == "resolved" else alarm.problem for alarm in mine]

    def first_of(self, name):
        return next((alarm for alarm in self.alarms if alarm.name == name), None)


# Each takes the lock $1, and runs the shell command $2 as its work. It prints "busy" if it is locked out.
SCRIPTS = {
    "pid file": '(set -C; echo $$ > "$1") 2>&- || { echo busy; exit 1; }; eval "$2"; s=$?; rm "$1"; exit $s',
    "touch": '[ -e "$1" ] && { echo busy; exit 1; }; touch "$1"; eval "$2"; s=$?; rm "$1"; exit $s',
    "mkdir": 'mkdir "$1" 2>&- || { echo busy; exit 1; }; eval "$2"; s=$?; rmdir "$1"; exit $s',
    "flock": 'exec flock -n -E 75 "$1" sh -c "$2"',
    "flock on a descriptor": 'exec 9> "$1"; flock -n 9 || { echo busy; exit 1; }; eval "$2"',
    "pid file that stays": 'kill -0 "$(cat "$1" 2>&-)" 2>&- && { echo busy; exit 1; }; echo $$ > "$1"; eval "$2"',
}


def job(kind, lock, work="sleep 0.3"):
    return ["sh", "-c", SCRIPTS[kind], "job", lock, work]


def runs(kind, lock, work="sleep 0.3"):
    """Return whether it got its lock."""
    done = run(*job(kind, lock, work), start_new_session=True)
    return "busy" not in done.stdout and done.returncode != 75


def statuses(config, command=None):
    """By the name of the lock. A job's object comes after its lock's."""
    said = reaper("status", "--json", "-c", config, command=command or hurried()).stdout.splitlines()
    return {Path(each["path"]).name: each for each in map(json.loads, said)}
