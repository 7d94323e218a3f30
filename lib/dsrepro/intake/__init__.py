"""Text that people give us, read into typed facts. Knows nothing of training."""
