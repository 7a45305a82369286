"""Writes valid JPEGs that Pillow's encoder will not: any sampling, scans, tables and fill bytes.

The coefficients are random, and Pillow's decoder says what picture they make.
"""

import random
from struct import pack

from tests.support.image_files import segment

DC_SYMBOLS = list(range(12))
AC_SYMBOLS = [0x00, 0xF0] + [run << 4 | size for size in range(1, 11) for run in range(16)]


def random_table(rng, symbols):
    """{symbol: code as a string of bits}. Lengths reach 16, and may leave most codes unused."""
    shortest, longest = rng.choice([(1, 16), (2, 16), (8, 16), (11, 13), (16, 16)])
    symbols = sorted(symbols, key=lambda symbol: symbols.index(symbol) * rng.random())
    lengths, room = [], 2**16 - 1
    for left in reversed(range(len(symbols))):
        length = min(shortest + int(rng.expovariate(0.5)), longest)
        while room - 2 ** (16 - length) < left * 2 ** (16 - longest):
            length += 1
        room -= 2 ** (16 - length)
        lengths.append(length)
    table, window = {}, 0
    for symbol, length in zip(symbols, sorted(lengths), strict=True):
        table[symbol] = f"{window:016b}"[:length]
        window += 2 ** (16 - length)
    return table


def table_segment(slot, table):
    lengths = [len(code) for code in table.values()]
    return segment(0xC4, bytes([slot, *map(lengths.count, range(1, 17)), *table]))


def coded(table, run, value):
    size = abs(value).bit_length()
    raw = value if value > 0 else value + 2**size - 1
    return table[run << 4 | size] + (f"{raw:0{size}b}" if size else "")


def _block(rng, dc_table, ac_table, difference, density):
    bits, run = [coded(dc_table, 0, difference)], 0
    for _ in range(63):
        if rng.random() >= density:
            run += 1
            continue
        value = rng.choice([-1, 1]) * (1 + int(rng.expovariate(0.25)))
        bits.append(ac_table[0xF0] * (run // 16) + coded(ac_table, run % 16, value))
        run = 0
    return "".join(bits) + (ac_table[0x00] if run else "")


def stuffed(bits):
    bits += "1" * (-len(bits) % 8)
    return int(bits, 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\x00")


def start_of_file(rng, marker, size, factors):
    """Up to the frame's header, with a random quantiser for each component."""
    parts = [b"\xff\xd8"]
    for slot in range(len(factors)):
        wide = rng.random() < 0.3
        steps = [rng.randint(1, 6) for _ in range(64)]
        parts.append(segment(0xDB, pack(f">B64{'BH'[wide]}", wide << 4 | slot, *steps)))
    described = [byte for c, (h, v) in enumerate(factors) for byte in (c + 1, h << 4 | v, c)]
    return [*parts, segment(marker, pack(">BHHB", 8, *size[::-1], len(factors)) + bytes(described))]


def mcus_of(size, factors, members):
    """A scan's MCUs, and the component of each block of one."""
    most_h, most_v = (max(axis) for axis in zip(*factors, strict=True))
    h, v = (1, 1) if len(members) > 1 else factors[members[0]]
    mcus = -(-size[0] * h // (8 * most_h)) * -(-size[1] * v // (8 * most_v))
    return mcus, [c for c in members for _ in range(factors[c][0] * factors[c][1] // (h * v))]


def written(seed, size, factors, scans=None, restart=0, density=0.1, fill=0):
    """`factors` holds each component's (h, v), and `scans` each scan's components. Every scan
    redefines the Huffman tables. `fill` bytes go before each marker that follows data."""
    rng = random.Random(seed)
    parts = start_of_file(rng, 0xC1, size, factors)
    parts.append(segment(0xDD, pack(">H", restart)))

    for members in scans or [range(len(factors))]:
        tables = {c: [random_table(rng, s) for s in (DC_SYMBOLS, AC_SYMBOLS)] for c in members}
        for c, (dc, ac) in tables.items():
            parts += table_segment(c + 1, dc), table_segment(0x10 | c + 1, ac)
        named = [byte for c in members for byte in (c + 1, 0x11 * (c + 1))]
        parts.append(segment(0xDA, bytes([len(members), *named, 0, 63, 0])))
        mcus, order = mcus_of(size, factors, members)
        for number, first in enumerate(range(0, mcus, restart or mcus)):
            bits, levels = [], dict.fromkeys(members, 0)
            for c in order * min(restart or mcus, mcus - first):
                level = rng.randint(-150, 150) if density else 0
                bits.append(_block(rng, *tables[c], level - levels[c], density))
                levels[c] = level
            if number:
                parts.append(bytes([0xFF, 0xD0 + (number - 1) % 8]))
            parts += stuffed("".join(bits)), b"\xff" * fill
    return b"".join([*parts, b"\xff\xd9"])


def never_in_step(side):
    """A square of `side` MCUs whose blocks all read alike by either of two unlike sets of tables,
    so that nothing tells a decoder that starts midway which component it is in."""
    rng, dc = random.Random(0), {4: "0"}
    levels = [[rng.randint(8, 15) for _ in range(3)] for _ in range(side * side // 2)]
    there_and_back = (sign * v for mcu in levels for sign in (1, -1) for v in mcu)
    frame = pack(">BHHB", 8, 8 * side, 8 * side, 3) + bytes([1, 0x11, 0, 2, 0x11, 0, 3, 0x11, 0])
    parts = [
        b"\xff\xd8",
        segment(0xDB, bytes([0] + [8] * 64)),
        segment(0xC0, frame),
        table_segment(0x00, dc),
        table_segment(0x10, {0: "0"}),
        table_segment(0x11, {0: "0", 1: "10"}),
        segment(0xDA, bytes([3, 1, 0x00, 2, 0x01, 3, 0x01, 0, 63, 0])),
        stuffed("".join(coded(dc, 0, difference) + "0" for difference in there_and_back)),
        b"\xff\xd9",
    ]
    return b"".join(parts)
