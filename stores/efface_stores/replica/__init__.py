"""The store of scope replicas."""
