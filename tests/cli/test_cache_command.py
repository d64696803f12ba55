from pypto_ops.cli import main
from pypto_ops.targets import cache


def test_show_and_clear(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PYPTO_CACHE_DIR", str(tmp_path))
    for name, part in (("add", 1), ("add-a5-0", 2), ("linear", 3)):
        cache.cached_library(
            name, cache.cache_key(part), lambda path: path.write_bytes(bytes(2**19))
        )
    assert main(["cache"]) == 0
    assert capsys.readouterr().out == f"{tmp_path}: 3 entries, 1.5 MiB\n  add: 2\n  linear: 1\n"
    assert main(["cache", "clear"]) == 0
    assert capsys.readouterr().out == f"Removed 3 entries from {tmp_path}\n"
    assert list(tmp_path.iterdir()) == []


def test_a_cache_that_was_never_made_is_empty(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PYPTO_CACHE_DIR", str(tmp_path / "absent"))
    assert [main(["cache", "show"]), main(["cache", "clear"])] == [0, 0]
    assert capsys.readouterr().out.count("0 entries") == 2
    assert list(tmp_path.iterdir()) == []
