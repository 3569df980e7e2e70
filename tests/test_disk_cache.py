import pytest

from wherry.system.disk_cache import DiskCache, source_digest


def test_every_kind_is_capped_and_the_least_recently_used_goes_first(tmp_path):
    made = []

    def get(key):
        cache = DiskCache(tmp_path / "kind", 16_000)
        return cache.get_or_make(key, lambda: made.append(key) or key.encode() * 900)

    for key in "abcdefghijklmnopqrstuvwxyz":
        assert (get(key), get("!")) == (key.encode() * 900, b"!" * 900)
    assert made.count("!") == 1
    assert 10_000 < sum(path.stat().st_size for path in tmp_path.glob("kind/*")) <= 16_000
    assert len(list(tmp_path.glob("kind/*"))) < 27


def test_a_pattern_of_sources_that_matches_nothing_is_an_error():
    with pytest.raises(FileNotFoundError, match="moved"):
        source_digest(("units.py", "moved/*.py"))
