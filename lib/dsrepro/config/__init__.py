"""What a DeepSpeed config means."""
