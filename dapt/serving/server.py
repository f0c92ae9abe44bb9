"""Binding the socket, and running the application until SIGTERM."""

import ipaddress
import logging
import socket

import uvicorn
from fastapi import FastAPI

from data_tools.common.errors import UserError

log = logging.getLogger(__name__)
SHUTDOWN_TIMEOUT_SECONDS = 60


def resolve_address(host: str, port: int, may_be_public: bool) -> tuple[socket.AddressFamily, str]:
    """Return the family and the IP address of `host`. By default, that must be a loopback one."""
    try:
        family, *_, (address, *_) = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise UserError(f"--host {host} is not an address of this machine ({error}).") from None
    if not (may_be_public or ipaddress.ip_address(address).is_loopback):
        raise UserError(
            f"Other machines can reach --host {host}. Set DAPT_API_KEY, or pass --no-api-key to "
            "let anyone on the network use the models."
        )
    return family, str(address)


def run_server(
    app: FastAPI, family: socket.AddressFamily, address: str, port: int, max_message_bytes: int
) -> None:
    """Serve until SIGTERM or SIGINT, and then finish the requests in flight."""
    try:
        listener = socket.create_server((address, port), family=family, backlog=2048)
    except OSError as error:
        raise UserError(f"Cannot listen on {address}:{port}: {error.strerror}.") from None
    # Accepted connections inherit it. Without it, each response waits for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    host = f"[{address}]" if family == socket.AF_INET6 else address
    log.info("Serving on http://%s:%d", host, listener.getsockname()[1])
    for name in ("dapt.inference", "data_tools"):  # Their progress and warnings are for files.
        logging.getLogger(name).setLevel(logging.ERROR)
    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        ws_max_size=max_message_bytes,
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
    )
    uvicorn.Server(config).run([listener])
