"""The worker: takes jobs from the queues, runs them on an engine, stores the results."""
