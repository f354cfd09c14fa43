"""Atomic writes of single files, and content digests."""

import errno

import pytest

from ctreg import InputError
from ctreg.storage.atomic import stage_file
from ctreg.storage.digest import compute_digest


def test_a_full_disk_leaves_the_earlier_file_unchanged(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(InputError, match="No space left"), stage_file(tmp_path / "a") as staged_path:
        staged_path.write_text("new")
        raise OSError(errno.ENOSPC, "")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "old")]


def test_the_digest_depends_on_content_and_settings_but_not_on_file_names(tmp_path):
    contents = {"original": "1", "copy": "1", "other": "2"}
    for name, text in contents.items():
        (tmp_path / name).write_text(text)
    digests = {name: compute_digest({"scan": tmp_path / name}, 4) for name in contents}
    assert digests["original"] == digests["copy"] != digests["other"]
    assert digests["original"] != compute_digest({"scan": tmp_path / "original"}, 5)
