"""Typed functions over the SQL in `sql/`. No other package runs SQL on the registry."""
