"""The worker, which takes jobs from the queues, runs them on an engine and stores the results."""
