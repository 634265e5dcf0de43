"""Continual learning: replay, tasks and their data."""
