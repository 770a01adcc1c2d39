"""All that outlives a process: the files beside the locks, the notes below /run, and the store below /var/lib."""
