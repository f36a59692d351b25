"""The caching allocator's rules, on cases worked out from its source."""

import pytest

from simdist_calibration.capture.allocator import least_reserved_bytes, reserved_bytes
from simdist_calibration.capture.recorder import Recorder, Storage

MIB = 2**20


def resizes(*changes, streams=()):
    """Each is a storage's name and its new size in MiB. Those in `streams` are on one of their own."""
    recorder, storages = Recorder(), {name: Storage("activations", name in streams) for name, _ in changes}
    for name, size in changes:
        recorder.resize(storages[name], int(size * MIB))
    return recorder.resizes


@pytest.mark.parametrize(("size", "reserved"), [(0.001, 2), (1, 2), (1.5, 20), (9.5, 20), (10, 10), (11, 12)])
def test_segments_come_in_sizes(size, reserved):
    assert reserved_bytes(resizes(("a", size))) == reserved * MIB


def test_a_freed_block_is_split_and_joined_again_but_only_on_its_own_stream():
    changes = ("a", 100), ("a", 0), ("b", 40), ("c", 60), ("b", 0), ("c", 0), ("d", 100)
    assert reserved_bytes(resizes(*changes)) == 100 * MIB
    assert reserved_bytes(resizes(*changes, streams="d")) == 200 * MIB


def test_a_small_tensor_pins_the_segment_that_it_was_cut_from():
    pinned = resizes(("a", 100), ("a", 0), ("kept", 20), ("large", 90))
    assert least_reserved_bytes(pinned, reserved_bytes(pinned)) == 190 * MIB
    free = resizes(("a", 100), ("a", 0), ("large", 120))
    assert (reserved_bytes(free), least_reserved_bytes(free, 220 * MIB)) == (220 * MIB, 120 * MIB)
