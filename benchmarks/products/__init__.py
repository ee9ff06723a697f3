"""Efface and its peers behind one interface, and the comparison that runs on it."""
