"""What worker processes share: the context, worker loop, job scheduler and logging."""
