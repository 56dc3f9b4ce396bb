"""One format for the logs of a command and of the engines that it starts."""

import logging


def log_to_stderr(*packages: str) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    for package in packages:
        logging.getLogger(package).setLevel(logging.INFO)
