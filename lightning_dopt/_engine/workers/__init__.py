"""The workers: their storage, declared state and records, and the consensus."""
