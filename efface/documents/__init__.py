"""Documents for people: the readable certificate, and the report of a period."""
