"""Writes valid progressive JPEGs with random scan scripts, tables and coefficients."""

import random
from collections import defaultdict
from struct import pack

from tests.preprocess.jpeg.writer import (
    AC_SYMBOLS,
    DC_SYMBOLS,
    coded,
    mcus_of,
    random_table,
    start_of_file,
    stuffed,
    table_segment,
)
from tests.support.image_files import segment

BAND_SYMBOLS = [0x10, 0x20, *AC_SYMBOLS, *range(0x30, 0xF0, 0x10)]


def random_script(rng, components):
    """Scans as (members, first, last, Ah, Al). Refinements need not keep to the earlier bands."""
    splits = [[[0, 1, 2]], [[0], [1], [2]], [[0], [1, 2]], [[0, 2], [1]]]

    def dc_scans(high, low):
        return [(m, 0, 0, high, low) for m in (rng.choice(splits) if components > 1 else [[0]])]

    shift = rng.randint(0, 2)
    script = dc_scans(0, shift)
    chains = [[scan for low in reversed(range(shift)) for scan in dc_scans(low + 1, low)]]
    for c in range(components):
        chain, shifts = [], dict.fromkeys(range(1, 64))
        while waiting := [k for k, shift in shifts.items() if shift != 0]:
            first = last = rng.choice(waiting)
            high, reach = shifts[first], rng.choice([0, 5, 63, 63, 63]) if len(chain) < 6 else 63
            while shifts.get(first - 1, -1) == high and last - first < reach:
                first -= 1
            while shifts.get(last + 1, -1) == high and last - first < reach:
                last += 1
            low = high - 1 if high else rng.randint(0, 2 * (len(chain) < 6))
            shifts |= dict.fromkeys(range(first, last + 1), low)
            chain.append(([c], first, last, high or 0, low))
        chains.append(chain)
    while chains := [chain for chain in chains if chain]:
        script.append(rng.choice(chains).pop(0))
    return script if len(script) <= 64 else random_script(rng, components)


def _dc_bits(rng, tables, components, refines):
    levels = defaultdict(int)
    for c in components:
        level = rng.randint(-40, 40)
        yield rng.choice("01") if refines else coded(tables[c], 0, level - levels[c])
        levels[c] = level


def _ac_bits(rng, table, blocks, band, refines, density):
    """Each block is the set of its nonzero coefficients, which grows."""
    ended, corrections = 0, ""  # blocks in the end-of-band run so far, and their correction bits

    def end_of_run():
        return (
            table[(ended.bit_length() - 1) << 4] + f"{ended:b}"[1:] + corrections if ended else ""
        )

    for nonzero in blocks:
        fresh = [k for k in band if k not in nonzero and rng.random() < density]
        if fresh or ended == 0x7FFF:
            yield end_of_run()
            ended, corrections = 0, ""
        zeros, last = 0, max(fresh, default=0)
        for k in band:
            if k in nonzero:
                corrections += rng.choice("01")
            elif k in fresh:
                size = 1 if refines else 1 + int(rng.expovariate(0.5))
                yield coded(table, zeros, rng.choice([-1, 1]) * size) + corrections
                zeros, corrections = 0, ""
            elif k < last and (zeros := zeros + 1) == 16:
                yield table[0xF0] + corrections
                zeros, corrections = 0, ""
        ended += last < band[-1]
        nonzero.update(fresh)
    yield end_of_run()


def written_progressive(seed, size, factors, restarts=(0,), density=0.1, fill=0):
    """As `written`. Each scan takes one of the restart intervals in `restarts`."""
    rng = random.Random(seed)
    parts = start_of_file(rng, 0xC2, size, factors)
    nonzero = [[set() for _ in range(mcus_of(size, factors, [c])[0])] for c in range(len(factors))]
    for members, first, last, high, low in random_script(rng, len(factors)):
        restart = rng.choice(restarts)
        parts.append(segment(0xDD, pack(">H", restart)))
        tables = {c: random_table(rng, BAND_SYMBOLS if first else DC_SYMBOLS) for c in members}
        parts += [table_segment(0x10 * (first > 0) | c + 1, tables[c]) for c in members]
        named = [byte for c in members for byte in (c + 1, 0x11 * (c + 1))]
        parts.append(segment(0xDA, bytes([len(members), *named, first, last, high << 4 | low])))
        mcus, order = mcus_of(size, factors, members)
        for number, start in enumerate(range(0, mcus, restart or mcus)):
            end = min(start + (restart or mcus), mcus)
            if first:
                blocks, band = nonzero[members[0]][start:end], range(first, last + 1)
                bits = _ac_bits(rng, tables[members[0]], blocks, band, high, density)
            else:
                bits = _dc_bits(rng, tables, order * (end - start), high)
            if number:
                parts.append(bytes([0xFF, 0xD0 + (number - 1) % 8]))
            parts += stuffed("".join(bits)), b"\xff" * fill
    return b"".join([*parts, b"\xff\xd9"])
