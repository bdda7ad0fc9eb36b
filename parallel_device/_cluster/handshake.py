"""How both ends of a connection prove that they hold its key, without sending it.

The listener sends a greeting and a challenge. The other end sends a challenge and its proof, and
only then gets the listener's. Every message has a fixed length, and none is parsed.
"""

import hmac
import secrets
import socket

GREETING = b"parallel-device\n"
_BYTES = 32
ANSWER_BYTES = 2 * _BYTES


class Refused(ConnectionError):
    """The other end has hung up, or does not hold the key."""


def new_secret() -> bytes:
    return secrets.token_bytes(_BYTES)


def _proof(key: bytes, role: bytes, challenges: bytes) -> bytes:
    return hmac.digest(key, role + challenges, "sha256")


def countersign(key: bytes, challenge: bytes, answer: bytes) -> bytes:
    """The listener's proof, if the answer to its challenge is right."""
    challenges = challenge + answer[:_BYTES]
    if not hmac.compare_digest(answer[_BYTES:], _proof(key, b"visitor", challenges)):
        raise Refused
    return _proof(key, b"listener", challenges)


def read_exactly(connection: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        more = connection.recv(count - len(data))
        if not more:
            raise Refused
        data += more
    return data


def dial(host: str, port: int, key: bytes, label: bytes, timeout: float) -> socket.socket:
    """A connection whose other end holds the key, and has been sent `label`."""
    connection = socket.create_connection((host, port), timeout)
    try:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if read_exactly(connection, len(GREETING)) != GREETING:
            raise Refused
        challenges = read_exactly(connection, _BYTES) + new_secret()
        connection.sendall(challenges[_BYTES:] + _proof(key, b"visitor", challenges) + label)
        proof = read_exactly(connection, _BYTES)
        if not hmac.compare_digest(proof, _proof(key, b"listener", challenges)):
            raise Refused
    except BaseException:
        connection.close()
        raise
    return connection


def keep_alive(connection: socket.socket) -> None:
    """Have the kernel end a quiet connection within seconds of losing the other machine."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_KEEPIDLE, 2),
        (socket.TCP_KEEPINTVL, 1),
        (socket.TCP_KEEPCNT, 5),
        (socket.TCP_USER_TIMEOUT, 7000),  # No probe is sent while any data is unacknowledged.
    ):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
