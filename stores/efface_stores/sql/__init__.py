"""The engine that erases people from a relational database, as a plan describes."""
