"""What `reaper report` shows: hold times, reaps, and what became of the reaps that a dry run spared."""
