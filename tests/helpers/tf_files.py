"""TensorFlow's checkpoints for the tests: those that it writes itself, and tables that it never would."""

import os
import struct

import cramjam
import google_crc32c


def written(oracle, tmp_path_factory):
    """The oracle's folder. Two test modules share one run, because importing TensorFlow is most of it."""
    folder = tmp_path_factory.getbasetemp() / "tensorflow"
    if not folder.exists():
        oracle("tf_checkpoints.py", folder, "narrow", *filter(None, [os.environ.get("JAXRES_TEST_DATA")]))
    return folder


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def block(records):
    """LevelDB's block of (key, value) pairs, with no key sharing its beginning."""
    body = b"".join(b"\0" + varint(len(key)) + varint(len(value)) + key + value for key, value in records)
    return body + struct.pack("<II", 0, 1)


def snappy(data):
    return bytes(cramjam.snappy.compress_raw(data))


def table(data, compression=0, index=None):
    """A table of one block, whose checksums are right whatever the block holds."""

    def sealed(content, method):
        crc = google_crc32c.value(content + bytes([method]))
        return content + struct.pack("<BI", method, ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    index = block([(b"\xff", varint(0) + varint(len(data)))]) if index is None else index
    handles = varint(0) + varint(0) + varint(len(data) + 5) + varint(len(index))
    footer = handles.ljust(40, b"\0") + struct.pack("<Q", 0xDB4775248B80FB57)
    return sealed(data, compression) + sealed(index, 0) + footer
