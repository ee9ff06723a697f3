"""The search service and its client."""
