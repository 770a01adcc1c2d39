"""Decides whether a lock stays or goes. It reads, and never writes."""
