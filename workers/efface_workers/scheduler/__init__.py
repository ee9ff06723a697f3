"""The outbox relay, the batch processor and callbacks."""
