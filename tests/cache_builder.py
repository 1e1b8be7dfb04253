"""Builds one cache entry, in a process of its own. Says what it does, and imports no PyTorch."""

import sys
import time
from pathlib import Path

from vae_accel.cache import Cache, make_key

KEY, PART = make_key("shared"), bytes(range(256)) * 1024


def obtain(cache, seconds):
    with cache.open(KEY) as entry:
        if entry.record is not None:
            assert (entry.folder / "artifact").read_bytes() == 4 * PART
            return "loaded"
        with (entry.folder / "artifact").open("xb", buffering=0) as file:
            for _ in range(4):
                file.write(PART)
                time.sleep(seconds / 4)
        entry.record = {"label": "shared"}
        return "built"


if __name__ == "__main__":
    cache = Cache(Path(sys.argv[1]))
    print("ready", flush=True)
    if input() == "once":
        print(obtain(cache, 0.2))
    else:
        while True:
            cache.remove(KEY)
            obtain(cache, 0)
