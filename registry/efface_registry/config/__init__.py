"""Settings and key files."""
