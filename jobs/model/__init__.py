"""The plain data that the other packages share: jobs, batches, requests and errors."""
