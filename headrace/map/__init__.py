"""`headrace map` runs a prompt on each row of a table, as a client of the Batch API."""
