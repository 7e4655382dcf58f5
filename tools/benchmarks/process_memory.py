"""How much memory the calling process has, in bytes."""

import re
import resource
from pathlib import Path


def resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def anonymous() -> int:
    """What is resident, and is not the page cache."""
    text = Path("/proc/self/smaps").read_text()
    return sum(map(int, re.findall(r"^Anonymous: +(\d+)", text, re.MULTILINE))) * 1024
