"""Track which problems are open, and tell somebody once when each begins and ends."""
