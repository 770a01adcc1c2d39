"""The context of a lock: its watch, its rule, the watch's clock and hosts, and what the daemon has seen of it."""
