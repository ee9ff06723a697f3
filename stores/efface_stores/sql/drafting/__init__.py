"""Drafting an erasure plan from a catalogue, without reading any row."""
