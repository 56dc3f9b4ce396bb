"""`headrace run`: a batch file from start to end, as a client of the API."""
