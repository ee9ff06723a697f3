"""Connectors to stores that applications fill. Each loads its library only when it is named."""
