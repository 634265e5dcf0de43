"""Saving and resuming, local files, the format and its migration."""
