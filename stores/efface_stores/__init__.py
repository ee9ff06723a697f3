"""The stores that hold copies of records, and the protocol that they follow."""
