"""Keep the store from growing with directories that come and go."""

from __future__ import annotations

from reaper.model import Config
from reaper.runs import past_runs
from reaper.state import store
from reaper.status import empty_files


def tidy_the_store(config: Config) -> None:
    """This may hang with a mount. A watch that is missing just now, as after a reboot, keeps what it has."""
    store.save_the_unsaved()
    store.forget_gone_directories((past_runs.KIND, empty_files.KIND), [watch.path for watch in config.watches])
