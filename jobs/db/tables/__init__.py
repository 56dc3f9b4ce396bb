"""Every table, as the newest revision in `migrations/` leaves it."""
