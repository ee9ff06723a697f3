"""The workers of store instances, and how stores are configured and opened."""
