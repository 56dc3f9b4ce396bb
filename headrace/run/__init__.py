"""`headrace run` runs a batch file from start to end, as a client of the Batch API.

`headrace map` uses the same parts to run a table.
"""
