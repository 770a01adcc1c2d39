"""On PYTHONPATH, this hides systemd-python, so that nothing reaches the machine's own journal."""
