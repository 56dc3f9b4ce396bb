import time


def eventually(condition, seconds=90, pause=0.02):
    """Poll `condition()` and return its first true value. The time limit only prevents a hang."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(pause)
    return value
