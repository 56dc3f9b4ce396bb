"""The steps of a job in the database: it is submitted, claimed and finished."""
