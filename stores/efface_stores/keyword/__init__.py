"""The Whoosh store."""
