"""Ids that sort by creation time, so that one index serves both lookups and ordered lists."""

import re
import secrets
import time


def new_id(prefix: str) -> str:
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(8)}"


def is_id(prefix: str, text: str) -> bool:
    return re.fullmatch(f"{prefix}[0-9a-f]{{32}}", text) is not None
