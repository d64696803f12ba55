import errno
import multiprocessing
import os
import signal

import pytest

from pypto_ops import ToolchainError
from pypto_ops.targets import cache

KEY = cache.cache_key("source")


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("PYPTO_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


class Builder:
    def __init__(self, content=b"binary" * 100):
        self.content = content
        self.runs = 0

    def __call__(self, output):
        self.runs += 1
        output.write_bytes(self.content)


def test_a_second_request_is_a_hit():
    build = Builder()
    first, second = (cache.cached_library("kernel", KEY, build) for _ in range(2))
    assert first == second
    assert first.read_bytes().startswith(build.content)
    assert build.runs == 1


def test_another_name_or_key_is_a_miss():
    build = Builder()
    requests = [("kernel", KEY), ("other", KEY), ("kernel", cache.cache_key("changed"))]
    assert len({cache.cached_library(name, key, build) for name, key in requests}) == 3
    assert build.runs == 3


def test_keys_keep_their_parts_apart():
    assert cache.cache_key("ab", "c") != cache.cache_key("a", "bc")


DAMAGE = {
    "emptied": lambda data: b"",
    "truncated": lambda data: data[:-1],
    "one bit changed": lambda data: bytes([data[0] ^ 1]) + data[1:],
    "lengthened": lambda data: data + b"\0",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_built_again(damage):
    build = Builder()
    path = cache.cached_library("kernel", KEY, build)
    whole = path.read_bytes()
    path.write_bytes(DAMAGE[damage](whole))
    assert cache.any_library("kernel") is None
    assert cache.cached_library("kernel", KEY, build).read_bytes() == whole
    assert build.runs == 2


def test_an_entry_under_another_entrys_name_is_a_miss():
    path = cache.cached_library("kernel", KEY, Builder(b"right"))
    cache.cached_library("other", KEY, Builder(b"wrong")).replace(path)
    assert cache.cached_library("kernel", KEY, Builder(b"right")).read_bytes().startswith(b"right")


def test_a_failed_build_leaves_nothing_behind(directory):
    def fail_half_way(output):
        output.write_bytes(b"half")
        raise ToolchainError("the compiler failed")

    with pytest.raises(ToolchainError, match="the compiler failed"):
        cache.cached_library("kernel", KEY, fail_half_way)
    assert list(directory.iterdir()) == []


def test_an_unusable_directory_names_the_fix(directory):
    directory.write_text("a file")
    with pytest.raises(ToolchainError, match="Set PYPTO_CACHE_DIR"):
        cache.cached_library("kernel", KEY, Builder())


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_racing_processes_each_get_a_whole_entry(directory):
    context = multiprocessing.get_context("fork")
    all_building = context.Barrier(4)

    def build(output):
        output.write_bytes(b"first half, ")
        all_building.wait(timeout=60)
        with output.open("ab") as file:
            file.write(b"second half")

    def race():
        path = cache.cached_library("kernel", KEY, build)
        assert path.read_bytes().startswith(b"first half, second half")

    processes = [context.Process(target=race) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 4
    assert list(directory.iterdir()) == [cache.any_library("kernel")]


def test_any_library_takes_the_newest_of_that_name_alone():
    old, new = (cache.cached_library("kernel", cache.cache_key(i), Builder()) for i in range(2))
    cache.cached_library("kernel-2", KEY, Builder())
    os.utime(old, (0, 0))
    assert cache.any_library("kernel") == new


def test_clear_removes_only_entries_and_abandoned_builds(directory):
    cache.cached_library("kernel", KEY, Builder())
    for name in ("pypto-build-abandoned", "pypto-build-running", "build-release"):
        (directory / name).mkdir()
    (directory / "lib-mine.so").touch()
    for name in ("pypto-build-abandoned", "build-release"):
        os.utime(directory / name, (0, 0))
    assert cache.clear() == 1
    kept = {path.name for path in directory.iterdir()}
    assert kept == {"pypto-build-running", "build-release", "lib-mine.so"}


def test_the_directory_is_private(directory):
    cache.cached_library("kernel", KEY, Builder())
    assert directory.stat().st_mode & 0o777 == 0o700
    directory.chmod(0o777)
    for use in (
        lambda: cache.cached_library("kernel", KEY, Builder()),
        lambda: cache.any_library("kernel"),
    ):
        with pytest.raises(ToolchainError, match="anyone can write to it"):
            use()


def test_past_the_limit_the_entries_used_longest_ago_go(monkeypatch):
    build = Builder(bytes(400 << 10))
    stale, recent = (cache.cached_library(name, KEY, build) for name in ("stale", "recent"))
    os.utime(stale, (0, 0))
    monkeypatch.setattr(cache, "_in_use", set())  # as in a new process
    monkeypatch.setenv("PYPTO_CACHE_MIB", "1")
    new = cache.cached_library("new", KEY, build)
    assert cache.entries() == [new, recent]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_spoils_only_new_entries(code, monkeypatch, directory):
    def refuse(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    old = cache.cached_library("old", KEY, Builder())
    monkeypatch.setattr(*((cache, "_seal") if code == errno.ENOSPC else (os, "mkdir")), refuse)
    assert cache.cached_library("old", KEY, refuse) == old
    with pytest.raises(ToolchainError, match=f"{os.strerror(code)}.*Set PYPTO_CACHE_DIR"):
        cache.cached_library("new", KEY, Builder())
    assert list(directory.iterdir()) == [old]


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_a_process_killed_while_it_builds_leaves_no_entry():
    def die_half_way(output):
        output.write_bytes(b"half")
        os.kill(os.getpid(), signal.SIGKILL)

    context = multiprocessing.get_context("fork")
    process = context.Process(target=cache.cached_library, args=("kernel", KEY, die_half_way))
    process.start()
    process.join()
    assert (process.exitcode, cache.entries()) == (-signal.SIGKILL, [])
    assert cache.cached_library("kernel", KEY, Builder(b"whole")).read_bytes().startswith(b"whole")
