"""Turns the results file into the tables and the chart of docs/reference/performance.md."""
