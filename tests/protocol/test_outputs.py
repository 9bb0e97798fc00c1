import errno
import os

import pytest
from duoscore.protocol.cli.outputs import check_outputs, writing
from duoscore.protocol.errors import StartupError


@pytest.fixture
def old(tmp_path):
    (path := tmp_path / "old").write_text("precious")
    return path


def test_a_full_disk_leaves_the_old_file_and_no_draft(old):
    with pytest.raises(StartupError, match=r"cannot write .*old: No space"), writing(old) as file:
        file.write(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert old.read_text() == "precious" and list(old.parent.iterdir()) == [old]


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_link_is_followed_and_the_mode_is_kept(old, mode):
    old.chmod(mode)
    (link := old.with_name("link")).symlink_to(old.name)
    with writing(link) as file:
        file.write(b"new")
    assert link.is_symlink() and old.read_text() == "new" and old.stat().st_mode & 0o777 == mode


def test_a_new_file_has_the_usual_mode(old):
    with writing(new := old.with_name("n" * 255)) as file:
        file.write(b"new")
    assert new.stat().st_mode == old.stat().st_mode


def test_a_pipe_is_written_in_place(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    check_outputs({"--json": pipe}, [], overwrite=False)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with writing(pipe) as file:
            file.write(b"new")
        assert reader.read() == b"new" and pipe.is_fifo()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("link", "is the input"),
        ("hard", "is the input"),
        ("shards/out", "inside the input"),
        ("shards", "is a folder"),
        ("locked", "is read-only"),
        ("astray", "folder is missing"),
        ("loop", "cannot write"),
        ("old/out", "cannot write"),
        ("n" * 300, "cannot write"),
    ],
    ids=range(9),
)
def test_an_output_that_would_fail_or_destroy_an_input_is_refused(tmp_path, old, name, cause):
    for link, target in {"link": "old", "astray": "absent/out", "loop": "loop"}.items():
        (tmp_path / link).symlink_to(target)
    (tmp_path / "hard").hardlink_to(old)
    (tmp_path / "shards").mkdir()
    (tmp_path / "locked").touch(0o444)
    with pytest.raises(StartupError, match=cause):
        check_outputs({"-o": tmp_path / name}, [None, old, tmp_path / "shards"], overwrite=True)
