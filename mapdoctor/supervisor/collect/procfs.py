"""What each thread of a process is waiting for, from /proc. Where /proc does not say, the answers are empty."""

import contextlib
import os
import platform
import re
import struct
from dataclasses import dataclass

from mapdoctor.record.observations import Wait

_CALLS = {
    "x86_64": {
        "futex": (202,),
        "read": (0, 17, 19, 43, 45, 47, 288),
        "write": (1, 20, 44, 46),
        "open": (2, 257),
        "poll": (7, 271),
        "select": (23, 270),
        "epoll": (232, 281, 441),
        "sleep": (35, 230),
        "connect": (42,),
        "child": (61, 247),
        "flock": (72, 73),
        "signal": (34, 128, 130),
    },
    "aarch64": {
        "futex": (98,),
        "read": (63, 65, 67, 202, 207, 212, 242),
        "write": (64, 66, 206, 211),
        "open": (56,),
        "poll": (73,),
        "select": (72,),
        "epoll": (22, 441),
        "sleep": (101, 115),
        "connect": (203,),
        "child": (95, 260),
        "flock": (25, 32),
        "signal": (133, 137),
    },
}
_NAMES = {number: name for name, numbers in _CALLS.get(platform.machine(), {}).items() for number in numbers}
_LONGEST_LIST = 4096
_FUTEX_PRIVATE, _FUTEX_COMMAND, _FUTEX_WAIT = 0x80, 0x7F, 0
_RUNTIME = re.compile(r"(libc|libpthread|libpython|python|ld-linux|ld-musl|libffi|libstdc\+\+|_ctypes)[-.\d]|python$")


@dataclass
class ThreadState:
    tid: int
    name: str
    running: bool
    switches: int
    call: list[int]  # the number, six arguments, the stack pointer and the program counter; empty if unknown
    sleeps: int = 0  # those of its switches in which it gave up the core by itself

    @property
    def in_futex(self) -> bool:
        return bool(self.call) and _NAMES.get(self.call[0]) == "futex"

    @property
    def sealed(self) -> bool:
        """In a wait with no timeout that only its own process can end."""
        return self.in_futex and bool(self.call[2] & _FUTEX_PRIVATE) and not self.call[4]


def _text(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def thread_ids(pid: int) -> list[int]:
    try:
        return sorted(map(int, os.listdir(f"/proc/{pid}/task")))
    except OSError:
        return []


def thread_state(pid: int, tid: int) -> ThreadState | None:
    status = _text(f"/proc/{pid}/task/{tid}/status")
    found = re.search(r"Name:\s(.*)\n(?:.*\n)?State:\s(.)", status)
    if not found:
        return None
    words = _text(f"/proc/{pid}/task/{tid}/syscall").split()
    call = [int(word, 0) for word in words] if len(words) == 9 else []
    switches = {kind: int(count) for kind, count in re.findall(r"(\w+)_ctxt_switches:\s(\d+)", status)}
    return ThreadState(tid, found[1], found[2] == "R", sum(switches.values()), call, switches.get("voluntary", 0))


def thread_states(pid: int) -> list[ThreadState]:
    return [state for tid in thread_ids(pid) if (state := thread_state(pid, tid))]


def running_threads(pid: int) -> int:
    stats = (_text(f"/proc/{pid}/task/{tid}/stat") for tid in thread_ids(pid))
    return sum(stat.rpartition(") ")[2].startswith("R") for stat in stats)


def bytes_read(pid: int, tid: int) -> int:
    """All that the thread has read by system calls, also from the page cache."""
    found = re.match(r"rchar: (\d+)", _text(f"/proc/{pid}/task/{tid}/io"))
    return int(found[1]) if found else 0


def shows_waits(pid: int) -> bool:
    return bool(_NAMES and _text(f"/proc/{pid}/syscall"))


def descriptor_target(pid: int, descriptor: int) -> str:
    try:
        return os.readlink(f"/proc/{pid}/fd/{descriptor}")
    except OSError:
        return ""


def has_mapped(pid: int, name: str) -> bool:
    return name in _text(f"/proc/{pid}/maps")


def is_free_threaded(pid: int) -> bool:
    """Such a build has a `t` after the version in the names of its program, its library and its extensions."""
    return bool(re.search(r"python3\.\d+t(\.so[.\d]*)?$|\.cpython-3\d+t-", _text(f"/proc/{pid}/maps"), re.MULTILINE))


def writable_bytes(pid: int) -> int:
    """The resident size of the private mappings that can be written to. Arrow files are mapped read-only."""
    sizes = re.findall(r"^\w+-\w+ rw.p .*\n(?:.*\n)*?Rss:\s+(\d+) kB", _text(f"/proc/{pid}/smaps"), re.MULTILINE)
    return 1024 * sum(map(int, sizes))


def _memory(pid: int, address: int, length: int) -> bytes:
    with contextlib.suppress(OSError, OverflowError, ValueError), open(f"/proc/{pid}/mem", "rb", buffering=0) as file:
        return os.pread(file.fileno(), length, address)
    return b""


def list_length(pid: int, address: int) -> int | None:
    """Of a CPython list, whose length follows its reference count and its type."""
    head = _memory(pid, address, 24)
    return struct.unpack("16xq", head)[0] if len(head) == 24 else None


def list_of_indices(pid: int, address: int) -> tuple[int, ...]:
    """A CPython list that begins with an `int`. Empty unless all its items are of that type and below 2**30."""
    head = _memory(pid, address, 32)
    length, items = struct.unpack("16xqQ", head) if len(head) == 32 else (0, 0)
    pointers = _memory(pid, items, 8 * length) if 0 < length <= _LONGEST_LIST else b""
    values = [_memory(pid, each, 28) for each in struct.unpack_from(f"{len(pointers) // 8}Q", pointers)]
    if len(values) != length or any(len(each) != 28 for each in values):
        return ()
    numbers = [struct.unpack("8xQqI", each) for each in values]
    # The size of a number with one digit at most is 0 or 1, and since Python 3.12 it is 1 or 8.
    if any(kind != numbers[0][0] or size not in (0, 1, 8) for kind, size, _ in numbers):
        return ()
    return tuple(digit if size else 0 for _, size, digit in numbers)


def code_ranges(pid: int) -> list[tuple[int, int, str]]:
    rows = re.findall(r"^(\w+)-(\w+) ..x. \S+ \S+ \S+\s+(/.*)$", _text(f"/proc/{pid}/maps"), re.MULTILINE)
    return [(int(low, 16), int(high, 16), os.path.basename(path)) for low, high, path in rows]


def describe_wait(pid: int, state: ThreadState, code: list[tuple[int, int, str]]) -> Wait | None:
    if not state.call:
        return None
    number, first, second, third, fourth = state.call[:5]
    name = _NAMES.get(number, str(number))
    if name == "futex":
        wait = Wait(name, bool(fourth), bool(second & _FUTEX_PRIVATE), first, library=_caller(pid, state, code))
        mutex = _memory(pid, first, 16)
        if second & _FUTEX_COMMAND == _FUTEX_WAIT and third == 2 and len(mutex) == 16:
            _, _, owner, users = struct.unpack("4i", mutex)  # glibc's layout
            wait.owner = owner if 0 < owner < 1 << 22 and 0 < users < 1 << 16 else None
        return wait
    if name in ("read", "write", "connect", "flock"):
        return Wait(name, False, target=descriptor_target(pid, first))
    if name == "poll" and len(polled := _memory(pid, first, 4)) == 4:
        return Wait(name, target=descriptor_target(pid, struct.unpack("i", polled)[0]))
    if name == "select" and not first:  # how Python 3.10 sleeps
        return Wait("sleep")
    if name == "child":
        return Wait(name, False, owner=first if 2 < first < 1 << 22 else None)  # waitid's first argument is no pid
    return Wait("poll" if name in ("select", "epoll") else name, name not in ("open", "signal"))


def _caller(pid: int, state: ThreadState, code: list[tuple[int, int, str]]) -> str:
    """The first library on top of the thread's stack that is neither libc nor Python. Nothing has to be paused."""
    top = _memory(pid, state.call[7], 320)
    for address in (state.call[8], *struct.unpack(f"{len(top) // 8}Q", top[: len(top) // 8 * 8])):
        library = next((name for low, high, name in code if low <= address < high), "")
        if "python" in library and _RUNTIME.match(library):
            break
        if library and not _RUNTIME.match(library):
            return library
    return ""


def file_lock_holders() -> list[tuple[str, int]]:
    """Each locked file on this machine that can be named, with the process that holds it."""
    found = []
    held = re.findall(r"^\d+: \w+\s+\w+\s+\w+\s+(\d+) \w+:\w+:(\d+)", _text("/proc/locks"), re.MULTILINE)
    for holder, inode in held[:200]:
        with contextlib.suppress(OSError), os.scandir(f"/proc/{holder}/fd") as descriptors:
            for each in descriptors:
                with contextlib.suppress(OSError):
                    if each.stat().st_ino == int(inode):
                        found.append((os.readlink(each.path), int(holder)))
                        break
    return found
