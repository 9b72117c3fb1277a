"""One worker's part of a `--disk-cache` folder, and the file that each entry has there.

Workers that share the folder each lock a subfolder, `kv-0`, `kv-1` and so on, which only their user can enter. Its
`mark` file names the KV in it, so a worker that starts again finds one of its own kind, whatever it is called.

An entry's file is named by its cache group and its hash, and holds:

    format | mark | header's length | header's XXH3 | payload's XXH3 | time | header | zeros | payload

The header is the entry's `BlockStored`, in MessagePack, and the zeros make the file whole sectors. The mark is a hash
of all that shapes the payload: the model, its draft head, the dtype and the layout. A file that differs in any of
these, or in its length, is no entry. The time of the write is in nanoseconds, since a file's own is too coarse to
put writes in order.
"""

import errno
import fcntl
import hashlib
import itertools
import mmap
import os
import re
import stat
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest as checksum_of

from warmroute_index.events import BlockStored
from warmroute_proto.errors import StartError
from warmroute_workers.cache.pool import BlockName
from warmroute_workers.cache.stores import name_of

FORMAT = b"wrkv0003"
"""Raise this when a file's bytes change their meaning."""

_PREFIX = struct.Struct("<8s16sIQQQ")
_MAX_HEADER_BYTES = 2**20
_HEADER = msgspec.msgpack.Decoder(BlockStored)
_ENTRY_FILE = re.compile(r"\d+-[0-9a-f]+\.kv")
_SUBFOLDER = re.compile(r"kv-\d+")
_MARK_FILE = "mark"
_SECTOR_BYTES = 4096


class DamagedError(OSError):
    """A file is not what was written for this cache."""


class _Claim(NamedTuple):
    folder: int
    mark_file: int
    """Holds the lock."""

    def close(self) -> None:
        os.close(self.mark_file)
        os.close(self.folder)


def file_bytes(payload_bytes: int, digests: int) -> int:
    """The most that an entry with this many hashes takes on the disk."""
    header_bytes = 96 + 34 * digests
    return _in_whole_sectors(_PREFIX.size + header_bytes + payload_bytes)


def make_root(root: str) -> None:
    """Raises StartError."""
    with _explaining(root):
        if os.path.lexists(root) and not os.path.isdir(root):
            raise StartError(f"--disk-cache {root} is not a folder")
        Path(root).mkdir(mode=0o700, parents=True, exist_ok=True)


class Folder:
    """Its methods may run on several threads at once, and raise OSError."""

    def __init__(self, path: str, claim: _Claim, mark: bytes, payload_bytes: tuple[int, ...]) -> None:
        self.path = path
        self._claim = claim
        self._mark = mark
        self._payload_bytes = payload_bytes
        self._direct_flag: int = getattr(os, "O_DIRECT", 0)
        self._sectors = mmap.mmap(-1, _in_whole_sectors(_PREFIX.size + _MAX_HEADER_BYTES + max(payload_bytes)))

    @classmethod
    def claim(cls, root: str, kv_digest: str, payload_bytes: tuple[int, ...]) -> Self:
        """Lock a free subfolder: one with this kind of KV, else any, else a new one. Raises StartError."""
        mark = hashlib.sha256(FORMAT + kv_digest.encode()).digest()[:16]
        make_root(root)
        with _explaining(root):
            known = sorted(filter(_SUBFOLDER.fullmatch, os.listdir(root)))
            alike = [name for name in known if _read_mark(Path(root, name)) == mark.hex()]
            for name in itertools.chain(alike, (f"kv-{number}" for number in itertools.count())):
                if claim := _try_to_claim(os.path.join(root, name)):
                    break
            assert claim
            with suppress(OSError):  # A full disk can still be read.
                os.pwrite(claim.mark_file, mark.hex().encode(), 0)
        return cls(os.path.join(root, name), claim, mark, payload_bytes)

    def close(self) -> None:
        self._claim.close()

    def scan(self) -> list[tuple[BlockStored, int]]:
        """Each entry, with when it was written. Files that are named like entries, but are none, are deleted."""
        entries = []
        for file_name in filter(_ENTRY_FILE.fullmatch, os.listdir(self._claim.folder)):
            try:
                with open(file_name, "rb", opener=self._open) as file:
                    entry, _, written_at = self._read_header(file, file_name)
                    entries.append((entry, written_at))
            except OSError:
                self._unlink(file_name)
        return entries

    def read(self, name: BlockName) -> memoryview:
        with open(_file_name(name), "rb", opener=self._open) as file:
            entry, checksum, _ = self._read_header(file, _file_name(name))
            payload = np.empty(self._payload_bytes[entry.group], np.uint8).data
            if file.readinto(payload) != len(payload) or checksum_of(payload) != checksum:
                raise DamagedError("its checksum is wrong")
        return payload

    def write(self, entry: BlockStored, payload: memoryview) -> None:
        """Nothing is synced. A file that a crash has torn fails its checks. Only one thread may write.

        It goes past the system's own cache where the file system allows. Filling that would cost ten times the CPU
        time, which a model may need, and would push all else out of it.
        """
        header = msgspec.msgpack.encode(entry)
        prefix = _PREFIX.pack(
            FORMAT, self._mark, len(header), checksum_of(header), checksum_of(payload), time.time_ns()
        )
        start = prefix + header
        size_bytes = _in_whole_sectors(len(start) + len(payload))
        self._sectors.seek(0)
        self._sectors.write(start.ljust(size_bytes - len(payload), b"\0"))
        self._sectors.write(payload)
        try:
            self._write_sectors(_file_name(name_of(entry)), size_bytes)
        except OSError as error:
            if error.errno != errno.EINVAL or not self._direct_flag:
                raise
            self._direct_flag = 0
            self._write_sectors(_file_name(name_of(entry)), size_bytes)

    def delete(self, name: BlockName) -> None:
        """This does not raise."""
        self._unlink(_file_name(name))

    def _write_sectors(self, file_name: str, size_bytes: int) -> None:
        unwritten = memoryview(self._sectors)[:size_bytes]
        file = self._open(file_name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | self._direct_flag)
        try:
            while unwritten:
                unwritten = unwritten[os.write(file, unwritten) :]
        finally:
            os.close(file)

    def _unlink(self, file_name: str) -> None:
        with suppress(OSError):
            os.unlink(file_name, dir_fd=self._claim.folder)

    def _open(self, file_name: str, flags: int) -> int:
        return os.open(file_name, flags | os.O_NOFOLLOW, 0o600, dir_fd=self._claim.folder)

    def _read_header(self, file: BinaryIO, file_name: str) -> tuple[BlockStored, int, int]:
        """Returns the entry, its payload's checksum and its time, and leaves the file at the payload."""
        prefix = file.read(_PREFIX.size)
        if len(prefix) < _PREFIX.size:
            raise DamagedError("it is cut short")
        file_format, mark, header_bytes, header_checksum, payload_checksum, written_at = _PREFIX.unpack(prefix)
        if file_format != FORMAT or mark != self._mark:
            raise DamagedError("it is of another format or model")
        header = file.read(min(header_bytes, _MAX_HEADER_BYTES))
        if not header or checksum_of(header) != header_checksum:
            raise DamagedError("its header's checksum is wrong")
        entry = _HEADER.decode(header)
        if _file_name(name_of(entry)) != file_name:
            raise DamagedError("it holds another entry")
        payload_bytes = self._payload_bytes[entry.group]
        if os.fstat(file.fileno()).st_size != _in_whole_sectors(file.tell() + payload_bytes):
            raise DamagedError("its length is wrong")
        file.seek(-payload_bytes, os.SEEK_END)
        return entry, payload_checksum, written_at


def _in_whole_sectors(size_bytes: int) -> int:
    return -(-size_bytes // _SECTOR_BYTES) * _SECTOR_BYTES


def _file_name(name: BlockName) -> str:
    group, digest = name
    return f"{group}-{digest.hex()}.kv"


def _read_mark(subfolder: Path) -> str:
    try:
        return (subfolder / _MARK_FILE).read_text(errors="replace")
    except OSError:
        return ""


def _try_to_claim(path: str) -> _Claim | None:
    """None if it is in use, or is not a folder of this user's. Raises OSError if it cannot be made."""
    try:
        os.mkdir(path, 0o700)
    except FileExistsError:
        if not _is_own_folder(os.lstat(path)):
            return None
    with ExitStack() as stack:
        folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        stack.callback(os.close, folder)
        if not _is_own_folder(os.fstat(folder)):
            raise PermissionError(errno.EPERM, "what is made there belongs to another user, so it is not private")
        os.fchmod(folder, 0o700)  # A volume's owner may have opened it to a group.
        mark_file = os.open(_MARK_FILE, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600, dir_fd=folder)
        stack.callback(os.close, mark_file)
        try:
            fcntl.flock(mark_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return None
        stack.pop_all()
    return _Claim(folder, mark_file)


def _is_own_folder(status: os.stat_result) -> bool:
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()


@contextmanager
def _explaining(root: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartError(f"cannot use --disk-cache {root}: {error.strerror}") from None
