"""Damage that knows no format."""

BOUNDARIES = (0, 1, -1, 2, -2, 127, 128, 255, 256, 2**15, 2**16 - 1, 2**16, 2**24, 2**30, 2**31 - 1, -(2**31))
WIDE_BOUNDARIES = (2**31, 2**32 - 1, 2**32, 2**62, 2**63 - 1, -(2**63))


def _block(data, random):
    start = random.randrange(len(data))
    return slice(start, start + random.choice((1, 4, 16, 64, 512)))


def truncate(data, random):
    del data[random.randrange(len(data)) :]


def flip_bits(data, random):
    for _ in range(random.choice((1, 1, 2, 8))):
        data[random.randrange(len(data))] ^= 1 << random.randrange(8)


def zero_block(data, random):
    block = _block(data, random)
    data[block] = bytes(len(data[block]))


def repeat_block(data, random):
    """Over other bytes, or between them."""
    block, at = data[_block(data, random)], random.randrange(len(data))
    data[at : at + random.choice((0, len(block)))] = block


def boundary_integer(data, random):
    size = random.choice((1, 2, 4, 4, 8))
    at = random.randrange(len(data)) // size * size
    value = random.choice((*BOUNDARIES, *WIDE_BOUNDARIES, len(data)))
    data[at : at + size] = (value % 256**size).to_bytes(size, "little")


def damaged(content, random):
    data = bytearray(content)
    if data:
        mutations = truncate, flip_bits, zero_block, repeat_block, boundary_integer
        random.choices(mutations, (1, 4, 2, 1, 4))[0](data, random)
    return bytes(data)


def any_file(path, random):
    return random.choice(sorted(x for x in path.rglob("*") if x.is_file())) if path.is_dir() else path


def damage_file(path, random):
    """Damages the file, or one in the folder."""
    file = any_file(path, random)
    file.write_bytes(damaged(file.read_bytes(), random))
