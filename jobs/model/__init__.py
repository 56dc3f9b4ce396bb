"""The plain data that every other package uses: jobs, batches, requests and errors."""
