"""Locks that carry an owner and a heartbeat: `reaper run` in wrapper.py, and `reaper.hold` in hold.py."""
