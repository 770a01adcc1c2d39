"""Who owns a lock, which processes belong to its job, and who has it open. Nothing here writes."""
