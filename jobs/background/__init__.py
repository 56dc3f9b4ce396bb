"""Work that Celery runs. SQL says what is due, so the broker may lose any task."""
