"""Diagnostics for an installation: configuration checks and residue scans."""
