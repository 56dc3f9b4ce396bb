"""What the whole fleet has done and is doing.

Parts write what happens to a journal in SQL. One observer adds that up, counts the backlog, and
stores a survey. So any API process can speak for all, by reading one row, and the counts of a
worker outlast it.
"""
