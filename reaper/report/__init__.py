"""What the reaper tells people and programs: messages, the journal, metrics and hooks."""
