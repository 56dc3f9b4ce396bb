"""Background tasks, run by Celery. SQL records what is due, so the broker may lose any task."""
