"""Which writer the disk limit stops, and when."""

import itertools
from types import SimpleNamespace

from outlast.sandboxes.providers.host import limits

MB = 2**20


def test_a_slow_writer_is_stopped_on_a_disk_that_others_fill_faster(tmp_path, monkeypatch):
    killed, written, free = [], {"1": [0], "2": [0], "3": [0]}, itertools.count(2**40, -100 * MB)
    monkeypatch.setattr(limits, "time", SimpleNamespace(monotonic=lambda: 0))
    monkeypatch.setattr(limits.DiskLimit, "_free_space", lambda _: next(free))
    monkeypatch.setattr(limits.DiskLimit, "_measure", lambda _: written["2"][0] + written["3"][0])
    processes = SimpleNamespace(read=lambda *_: written, kill=killed.append)
    limit = limits.DiskLimit(processes, [str(tmp_path)], 30 * MB, str(tmp_path / "mark"))

    while not killed and written["2"][0] < 30 * MB + 2 * limits.SLACK_BYTES:
        written["2"][0] += MB
        written["3"][0] += 100
        assert limit.hold()

    assert killed == ["2"] and written["2"][0] > 30 * MB


def test_the_less_room_is_left_the_sooner_it_looks_again(tmp_path, monkeypatch):
    free = iter([4096 * MB, 1024 * MB, MB])
    monkeypatch.setattr(limits.DiskLimit, "_free_space", lambda _: next(free))
    limit = limits.DiskLimit(None, [str(tmp_path)], 2**40, str(tmp_path / "mark"))
    assert [limit.hold() and limit.safe_wait_s() for _ in range(2)] == [0.25, 0.02]
