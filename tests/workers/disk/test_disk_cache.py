"""The disk cache, on real files, under a simulated engine."""

import errno
import fcntl
import os
import stat
import threading
from dataclasses import replace

import pytest

from tests.support.cluster import QUICK, prompt
from tests.support.engines import Driver
from tests.support.waiting import block_until
from warmroute_proto.errors import StartError
from warmroute_workers.config import EngineConfig
from warmroute_workers.disk import folder, readers, store
from warmroute_workers.loading import load_engine

TEXT = prompt(0, 161)
BLOCK_GIB = 2**-9 + 2**-18
"""A simulated block, and the sector for its header."""


class Engine(Driver):
    def __init__(self, config):
        super().__init__(load_engine(config).core)
        self.config = config
        self.disk = self.core.loader.tiers.disk

    def ask(self, token_ids=TEXT):
        """Returns the loaded tokens."""
        result = self.submit(token_ids, 2)
        while not result.ended:
            block_until(lambda: not self.core.awaits_loads, pause_seconds=0.001)
            self.step()
        assert (result.error, self.core.cache.pool.pinned_pages) == (None, 0)
        return result.loaded_tokens

    def flush(self):
        block_until(lambda: not self.disk.backlog_bytes, pause_seconds=0.001)
        self.step()

    def evict_all(self):
        pool = self.core.cache.pool
        for block in list(pool._idle):
            pool.evict(block)

    def file_of(self, block):
        entry = next(event for event in self.events if getattr(event, "end_tokens", 0) == 16 * (block + 1))
        return next(self.root.glob(f"*/0-{entry.digests[-1].hex()}.kv"))


@pytest.fixture
def root(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def start(toy_model, root, monkeypatch):
    """Starts an engine. Given one, it stops that first."""
    running = []
    monkeypatch.setattr(store, "_GATHERING_SECONDS", 0.001)

    def start(stopping=None, **settings):
        if stopping:
            running.remove(stopping)
            stopping.disk.close()
        config = EngineConfig(toy_model, simulated=True, speeds=QUICK, cache_tokens=512, disk_cache=str(root))
        running.append(Engine(replace(config, **settings)))
        running[-1].root = root
        return running[-1]

    yield start
    for engine in running:
        engine.disk.close()


def test_what_was_never_evicted_survives_a_restart_and_is_private(start, root):
    engine = start()
    assert engine.ask(prompt(0, 500)) == 0
    for label in range(1, 4):
        engine.ask(prompt(label, 500))
    assert engine.step().gauges.tiers[0].used_tokens == 4 * 496
    assert engine.ask(prompt(9, 161)) == 0
    (root / "kv-0").chmod(0o775)
    assert start(engine).ask(prompt(9, 161)) == 160
    modes = {stat.filemode(path.stat().st_mode) for path in (root, *root.rglob("*"))}
    assert modes == {"drwx------", "-rw-------"}


def test_workers_that_share_a_folder_each_find_their_own_kind_in_any_order(start, root):
    root.mkdir()
    (root / "kv-0").symlink_to(root.parent)
    small, large = start(), start(block_tokens=32)
    small.ask()
    large.ask()
    small.disk.close()
    small.disk.close = lambda: None
    assert [start(large, block_tokens=32).ask(), start().ask()] == [160, 160]
    assert sorted(path.name for path in root.iterdir()) == ["kv-0", "kv-1", "kv-2"]


def test_files_of_another_format_or_layout_are_misses_and_only_they_are_deleted(start, root, monkeypatch):
    engine = start()
    engine.ask()
    (root / "kv-0" / "notes.txt").write_text("mine")
    engine = start(engine, draft="head")
    assert sorted(path.name for path in (root / "kv-0").iterdir()) == ["mark", "notes.txt"]
    assert engine.ask() == 0
    engine.flush()
    monkeypatch.setattr(folder, "FORMAT", b"wrkv9999")
    assert start(engine, draft="head").ask() == 0


def test_it_stays_within_its_size_and_a_smaller_one_keeps_the_start_of_the_newest_prefix(start, root):
    engine = start(disk_cache_gib=25 * BLOCK_GIB)
    for label in (3, 2, 1, 0):
        engine.ask(prompt(label, 161))
        engine.flush()
        assert len(list(root.glob("*/*.kv"))) <= 25
    for path in root.glob("*/*.kv"):  # A file's clock is coarse, and a copy of the folder loses its times.
        os.utime(path, (0, 0))
    engine = start(engine, disk_cache_gib=6 * BLOCK_GIB)
    assert engine.ask() == 96
    engine.flush()
    start(engine, disk_cache_gib=6 * BLOCK_GIB)
    assert len(list(root.glob("*/*.kv"))) == 6


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "payload": lambda path, _: flip(path, -1),
    "header": lambda path, _: flip(path, 60),
    "length": lambda path, _: flip(path, 27),
    "mark": lambda path, _: flip(path, 9),
    "cut": lambda path, _: path.write_bytes(path.read_bytes()[:-1]),
    "empty": lambda path, _: path.write_bytes(b""),
    "longer": lambda path, _: path.write_bytes(path.read_bytes() + b"\n"),
    "gone": lambda path, _: path.unlink(),
    "swapped": lambda path, other: path.write_bytes(other.read_bytes()),
}


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_ends_the_hit_there_and_is_written_anew(start, damage, restarts):
    engine = start()
    engine.ask()
    engine.evict_all()
    engine.flush()
    DAMAGE[damage](engine.file_of(4), engine.file_of(5))
    if restarts:
        engine = start(engine)
    assert engine.ask() == 64
    assert start(engine).ask() == 160


def test_writes_gather_but_a_stop_or_a_large_backlog_does_not_wait_for_that(start, root, monkeypatch):
    monkeypatch.setattr(store, "_GATHERING_SECONDS", 3600)
    engine = start()
    engine.ask(prompt(1, 33))
    assert not list(root.glob("*/*.kv"))
    engine = start(engine)
    assert engine.ask(prompt(1, 33)) == 32
    engine.ask(prompt(2, 161))
    block_until(lambda: len(list(root.glob("*/*.kv"))) >= 10)


def test_a_file_system_that_refuses_direct_writes_gets_plain_ones(start, monkeypatch):
    write = os.write

    def write_plainly(file, data):
        if fcntl.fcntl(file, fcntl.F_GETFL) & getattr(os, "O_DIRECT", 0):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return write(file, data)

    monkeypatch.setattr(os, "write", write_plainly)
    engine = start()
    engine.ask()
    assert start(engine).ask() == 160


def test_on_a_full_disk_it_makes_do_with_less_and_later_grows_again(start, root, monkeypatch, caplog):
    write = folder.Folder.write

    def write_if_room(self, *arguments):
        write(self, *arguments)
        if len(list(root.glob("*/*.kv"))) > 15:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    engine = start()
    with monkeypatch.context() as patch:
        patch.setattr(folder.Folder, "write", write_if_room)
        for label in (3, 2, 1, 0):
            engine.ask(prompt(label, 161))
            engine.flush()
    assert caplog.text.count("No space left on device") == 1
    engine = start(engine)
    assert engine.ask() == 160

    with monkeypatch.context() as patch:
        patch.setattr(store, "_RETRY_SECONDS", 0)
        patch.setattr(folder.Folder, "write", write_if_room)
        engine.ask(prompt(4, 161))
        engine.flush()
    for label in (5, 6):
        engine.ask(prompt(label, 161))
    engine.flush()
    assert len(list(root.glob("*/*.kv"))) >= 20


def test_a_disk_that_hangs_holds_up_only_those_that_read_it(start, monkeypatch):
    engine = start()
    engine.ask()
    engine.evict_all()
    engine.flush()
    mended = threading.Event()
    for name in ("read", "write"):
        method = getattr(folder.Folder, name)
        monkeypatch.setattr(folder.Folder, name, lambda *given, method=method: mended.wait() and method(*given))
    monkeypatch.setattr(store, "_BACKLOG_BYTES", 3 * 2**21)

    reading = engine.submit(TEXT)
    other = engine.submit(prompt(1, 200), 3)
    for _ in range(4):
        engine.step()
    assert (reading.ended, other.ended) == (False, True)
    assert engine.disk.backlog_bytes == 3 * BLOCK_GIB * 2**30
    engine.core.cancel(0, len(engine.results) - 2)
    assert engine.core.cache.pool.pinned_pages == 0
    mended.set()


def test_those_that_read_a_disk_that_hangs_compute_after_all_and_it_is_used_again_later(start, monkeypatch, caplog):
    monkeypatch.setattr(readers, "_PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr(readers, "_READERS", 1)
    engine = start()
    texts = [prompt(label, 161) for label in range(3)]  # They take all the room on the device.
    for text in texts:
        engine.ask(text)
    engine.evict_all()
    engine.flush()
    mended = threading.Event()
    read = folder.Folder.read
    monkeypatch.setattr(folder.Folder, "read", lambda *given: mended.wait() and read(*given))

    results = [engine.submit(text, 2) for text in (*texts, prompt(9, 400))]
    while not all(result.ended for result in results):
        block_until(lambda: not engine.core.awaits_loads, seconds=5, pause_seconds=0.001)
        engine.step()
    assert {(result.error, result.loaded_tokens) for result in results} == {(None, 0)}
    assert engine.core.cache.pool.pinned_pages == 0
    assert "no answer" in caplog.text
    mended.set()
    assert start(engine).ask(texts[0]) == 160


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"disk_cache": __file__}, "is not a folder"),
        ({"disk_cache": f"{__file__}/below"}, "cannot use --disk-cache .*: Not a directory"),
        ({"disk_cache_gib": 1e-4}, "--disk-cache-gib 0.0001 is less than one block"),
        ({"host_cache_gib": 1e-4}, "--host-cache-gib 0.0001 is less than one block"),
    ],
)
def test_a_tier_that_cannot_work_says_why(start, settings, message):
    with pytest.raises(StartError, match=message):
        start(**settings)
