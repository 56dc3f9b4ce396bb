"""Files, kept in the database so that no two parts need a disk in common."""
