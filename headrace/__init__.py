"""The command line, and the code that assembles the service's components into a process."""
