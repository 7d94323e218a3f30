"""What runs inside a rank. Imports only the standard library, torch and what the run needs."""
