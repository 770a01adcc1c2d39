"""What can be proven of a lock: what it says, who owns it and who uses it. Nothing here writes."""
