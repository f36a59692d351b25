import os

import pytest

from simdist import ScenarioError
from simdist.files.writing import write_whole


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "out.html").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ScenarioError, match=r"out\.html: .*No space left"):
        write_whole("new", path)
    assert [one.read_text() for one in tmp_path.iterdir()] == ["old"]


@pytest.mark.skipif(os.name != "posix", reason="needs links and modes")
def test_a_link_stays_a_link_and_a_private_file_private(tmp_path):
    (path := tmp_path / "out.html").touch(mode=0o600)
    (link := tmp_path / "link.html").symlink_to(path)
    write_whole("new", link)
    assert (link.is_symlink(), path.read_text(), path.stat().st_mode & 0o777) == (True, "new", 0o600)
