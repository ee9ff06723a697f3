"""Forget jobs that applications send through their own Celery broker."""
