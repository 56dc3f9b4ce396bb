"""Fleet-wide metrics and the state of the queues.

Processes append their metrics to a journal in SQL. One monitor adds them up, counts the backlog,
and stores a snapshot. Any API process can then report on the whole fleet by reading one row, and a
worker's counts survive that worker.
"""
