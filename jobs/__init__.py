"""What a job is and how it moves. All SQL and all broker traffic live here."""
