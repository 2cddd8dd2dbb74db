"""TLS for a local cluster, in which one broken connection does not take others with it.

With OpenSSL 3.4 and later, Python leaves a failed system call in its thread's queue of errors (python/cpython#148594).
The next read of any other socket then fails too, and Dask would drop a healthy worker.
"""

import contextlib
import ssl
from collections.abc import Iterator
from typing import Any

from distributed import Security


@contextlib.contextmanager
def _clearing_errors(context: ssl.SSLContext) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not isinstance(error, ssl.SSLError):
            with contextlib.suppress(ssl.SSLError):  # Python empties the queue when it refuses a list of ciphers.
                ssl.SSLContext(context.protocol).set_ciphers("none")
        raise


class _Socket(ssl.SSLSocket):
    def do_handshake(self, block: bool = False) -> None:
        with _clearing_errors(self.context):
            super().do_handshake(block)

    def read(self, *args: Any, **kwargs: Any) -> Any:
        with _clearing_errors(self.context):
            return super().read(*args, **kwargs)

    def send(self, *args: Any, **kwargs: Any) -> int:
        with _clearing_errors(self.context):
            return super().send(*args, **kwargs)


def _with_our_sockets(arguments: dict[str, Any]) -> dict[str, Any]:
    arguments["ssl_context"].sslsocket_class = _Socket
    return arguments


class LocalSecurity(Security):  # type: ignore[misc]
    def get_connection_args(self, role: str) -> dict[str, Any]:
        return _with_our_sockets(super().get_connection_args(role))

    def get_listen_args(self, role: str) -> dict[str, Any]:
        return _with_our_sockets(super().get_listen_args(role))
