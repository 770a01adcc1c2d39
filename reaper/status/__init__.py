"""One status for a lock: the facts, the gate's verdict, the problem if there is one, and the next step."""
