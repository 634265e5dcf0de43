"""One run over separate jobs, which share only a folder or a bucket."""
