"""The rules of scheduling. They read no database and no clock."""
