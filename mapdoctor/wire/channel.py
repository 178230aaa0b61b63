"""Pickled messages on a socket between two of mapdoctor's own processes."""

import pickle
import socket
import struct
from typing import Any

LENGTH = struct.Struct("Q")  # before each message


class Channel:
    """Reading never waits for the rest of a message, because its sender may be stopped or stuck."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)  # whatever socket.setdefaulttimeout says
        self.socket = connection
        self.ended = False
        self._received = bytearray()

    def send(self, message: object) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self.socket.sendall(LENGTH.pack(len(data)) + data, getattr(socket, "MSG_NOSIGNAL", 0))

    def receive(self) -> Any:
        """The next message, or None once the other end is closed."""
        while not self._has_message():
            if not self._read(0):
                return None
        return self._take()

    def arrived(self) -> list[Any]:
        while self._read(socket.MSG_DONTWAIT):
            pass
        messages = []
        while self._has_message():
            messages.append(self._take())
        return messages

    def _read(self, flags: int) -> bool:
        try:
            data = self.socket.recv(1 << 16, flags)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        self._received += data
        self.ended = not data
        return bool(data)

    def _has_message(self) -> bool:
        held = len(self._received) - LENGTH.size
        return held >= 0 and held >= LENGTH.unpack_from(self._received)[0]

    def _take(self) -> Any:
        end = LENGTH.size + LENGTH.unpack_from(self._received)[0]
        data = self._received[LENGTH.size : end]
        del self._received[:end]
        return pickle.loads(data)
