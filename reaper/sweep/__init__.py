"""Walks a watch, has its locks judged, and removes the stale ones."""
