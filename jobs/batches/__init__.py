"""A batch is a file of requests. Each line of the file runs as a job."""
