"""`reaper cron`: the scheduled jobs, and how each is guarded. It reads their text, and runs nothing."""
