"""The fault suite: clients run under injected faults, and a checker verifies their history."""
