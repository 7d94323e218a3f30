"""Built-in workloads. Each file is sent to the ranks whole, like a user's own."""
