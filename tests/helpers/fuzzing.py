"""Seeded damage to a file, and the check that reading it gives a result or a JaxresError."""

import collections
import itertools
import random
import struct
import tracemalloc

import jaxres

SLACK = 8 * 2**20
"""The memory that reading may take beyond three times the size of the checkpoint."""
HUGE = (
    *(struct.pack(f"{order}I", n) for order in "<>" for n in (2**28, 2**31 - 1, 2**32 - 1)),
    *(struct.pack(f"{order}Q", n) for order in "<>" for n in (2**30, 2**40, 2**63 - 1, 2**64 - 1)),
    *(b"\xff" * length + b"\x07" for length in (4, 5, 8)),  # Varints.
    b"\xff" * 9 + b"\x01",
    b"999999999",
)


def mutants(data, count=60, seed=0):
    """Yields a description and the bytes of `count` damaged copies: cut short, flipped, or with a huge number."""
    rng = random.Random(seed)

    def place():
        # Formats keep their structure at the ends; the middle of a large file is mostly values.
        near = rng.randrange(min(len(data), 2 ** rng.randint(4, 12)))
        return rng.choice((near, len(data) - 1 - near, rng.randrange(len(data))))

    for kind in itertools.islice(itertools.cycle(("flip", "huge", "flip", "cut", "huge", "insert")), count):
        at, number = place(), rng.choice(HUGE)
        if kind == "cut":
            yield f"cut to {at} bytes", data[:at]
        elif kind == "flip":
            flips = {place(): rng.choice((1, 0x80, rng.randrange(1, 256))) for _ in range(rng.randint(1, 3))}
            mutant = bytearray(data)
            for position, bits in flips.items():
                mutant[position] ^= bits
            yield f"bits flipped: {flips}", bytes(mutant)
        else:
            replaced = len(number) if kind == "huge" else 1
            yield f"{number!r} for {replaced} bytes at {at}", data[:at] + number + data[at + replaced :]


def attempt(source, cap, load=False, **hints):
    """Reads a source, or loads it, within `cap` bytes. Returns the result or the JaxresError.

    tracemalloc sees Python's and numpy's memory, but not a C library's own. Imports count, so read a whole
    file of the format first. A `cap` of None leaves tracemalloc off: before Python 3.12.9, stopping it while
    a native thread (such as TensorStore's) asks for the GIL ends the process.
    """
    if cap is not None:
        tracemalloc.start()
    try:
        try:
            outcome = jaxres.load(source, **hints) if load else jaxres.read_tensors(source)
        except jaxres.JaxresError as error:
            outcome = error
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert cap is None or peak <= cap, f"reading {source} took {peak:,} bytes, and {cap:,} are allowed"
    return outcome


def assert_survives(
    path, *, source=None, count=60, seed=0, cases=None, load=False, same=False, traced=True, **hints
):
    """Puts each mutant in a file's place and reads it. Returns the counts of "read" and "refused".

    Args:
        path: a whole file in a temporary folder. It is put back at the end.
        source: what to open, if not `path`: the folder, or the file that refers to it.
        cases: descriptions and bytes in place of `mutants`: deep nesting, or damage under a mended checksum.
        load: call `jaxres.load` with the hints, which also builds the network, and not `read_tensors`.
        same: the format has checksums, so what `read_tensors` returns must be what the whole file holds.
        traced: check the memory too.
    """
    source, data, outcomes = source or path, path.read_bytes(), collections.Counter()
    whole = jaxres.load(source, **hints) if load else jaxres.read_tensors(source)
    beside = sum(file.stat().st_size for file in path.parent.rglob("*") if file.is_file() and file != path)

    def put(content):
        path.unlink()  # Writing over a file that is still mapped into memory could end the process.
        path.write_bytes(content)

    try:
        for description, mutant in mutants(data, count, seed) if cases is None else cases:
            put(mutant)
            try:
                cap = 3 * (max(len(data), len(mutant)) + beside) + SLACK
                outcome = attempt(source, cap if traced else None, load, **hints)
                refused = isinstance(outcome, jaxres.JaxresError)
                assert refused or not same or _contents(outcome) == _contents(whole), "damage went unnoticed"
            except Exception as error:
                error.add_note(f"The mutant of {path.name}: {description}")
                raise
            outcomes["refused" if refused else "read"] += 1
    finally:
        put(data)
    assert outcomes, "there were no mutants"
    return outcomes


def _contents(tensors):
    return {name: (value.dtype, value.shape, value.tobytes()) for name, value in tensors.items()}
