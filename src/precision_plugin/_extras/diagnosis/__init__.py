"""Finds out why steps keep being skipped."""
