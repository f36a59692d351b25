from simdist import formatting


def test_figures():
    assert formatting.format_rate(12.5e9) == "12.5 GB/s"
    assert formatting.format_rate(12.5e9, bits=True) == "100 Gb/s"
    assert formatting.format_size(553_430_176) == "553 MB"
    assert formatting.format_size(999_999) == "1 MB"
    assert formatting.format_size(16 * 1024**3, binary=True) == "16 GiB"
    assert formatting.format_duration(0.27849) == "278 ms"
    assert formatting.format_duration(4321.0) == "4,321 s"
    assert formatting.format_duration(0) == "0 s"
    assert formatting.format_count(70_553_706_496) == "70.6B"
