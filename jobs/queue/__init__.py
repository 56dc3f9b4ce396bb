"""The job queue in the database: submitting, claiming and ending jobs, and the queue's state."""
