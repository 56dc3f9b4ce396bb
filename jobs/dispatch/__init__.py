"""Moves waiting jobs from SQL to the broker, in the order that `jobs.policies` chooses."""
