"""Imports damaged copies of a model, under a cap on memory and on each import's time.

    python fuzz.py TRIALS SEED SOURCE [FILES BESIDE IT]...

Anything but a bundle or a SetupError ends the program. It prints how many were refused.
"""

import faulthandler
import re
import resource
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from ssdserve.errors import SetupError
from ssdserve.models.importers import ImportSettings, import_model

MORE_BYTES, SECONDS = 3 * 2**30, 30
EXTREMES = 0, 1, -1, 2, 7, 255, 4096, 99999, 2**31 - 1, -(2**31)


def damaged(data, random):
    way, at = random.integers(5), int(random.integers(len(data)))
    if not way:
        return data[:at]
    if b"\0" not in data and way > 1:
        words = list(re.finditer(rb"\d+" if way > 2 else rb"\w+", data))
        old, other = (words[index] for index in random.integers(len(words), size=2))
        new = b"%d" % random.choice(EXTREMES) if way > 2 else other[0]
        return data[: old.start()] + new + data[old.end() :]
    # Most bytes are weights, so aim near the small numbers that sizes and offsets are.
    array = np.frombuffer(data, np.uint8).copy()
    small = np.flatnonzero((array[:-4] < 16) & (array[1:-3] < 16))
    for at in random.choice(small if len(small) else len(data) - 4, 2):
        if way % 2:
            array[at] = random.integers(256)
        else:
            array[at : at + 4] = np.int32([random.choice(EXTREMES)]).view(np.uint8)
    return array.tobytes()


def main(trials, seed, *files):
    with TemporaryDirectory() as folder:
        copies = [Path(shutil.copy(file, folder)) for file in files]
        size = (40, 32) if copies[0].suffix == ".params" else None
        settings = ImportSettings(
            labels=("ant", "bee", "cow"),
            mean=(0, 0, 0),
            std=(1 if copies[0].suffix == ".xml" else 99,) * 3,  # an IR normalises inside
            size=size,
            precision="fp32",
        )
        import_model(copies[0], settings)
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + MORE_BYTES,) * 2)
        refused = 0
        for trial in range(int(trials)):
            path = copies[trial % len(copies)]
            whole = path.read_bytes()
            path.write_bytes(damaged(whole, np.random.default_rng([int(seed), trial])))
            faulthandler.dump_traceback_later(SECONDS, exit=True)
            try:
                import_model(copies[0], settings)
            except SetupError as error:
                assert not re.search("MemoryError|alloc", str(error)), f"trial {trial}: {error}"
                refused += 1
            path.write_bytes(whole)
        print(refused)


if __name__ == "__main__":
    faulthandler.enable()
    main(*sys.argv[1:])
