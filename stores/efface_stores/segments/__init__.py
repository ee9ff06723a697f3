"""The storage of the vector and keyword indexes: segments in a data file, and their catalog."""
