"""All that lets one module serve many workers. ``WorkerModule`` is its front."""
