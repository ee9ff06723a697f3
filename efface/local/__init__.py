"""The local stack: a private Postgres, Redis and the workers, in one home directory."""
