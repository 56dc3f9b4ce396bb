"""The command line, and the code that assembles the service's components into a process."""


def main() -> None:
    """Run the command. Each engine's process imports this module again, and needs none of it."""
    from headrace import cli

    cli.main()
