"""A server's options, and the rule on where it may listen."""

import os
import re
import socket
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Any, NamedTuple

from flagprompt.errors import FlagpromptError, require
from flagprompt.options import Options, option

TOKEN_VARIABLE = "FLAGPROMPT_TOKEN"


@dataclass(frozen=True, kw_only=True)
class ServerOptions(Options):
    """Where a server listens, and how much it takes on."""

    host: str = option("127.0.0.1", f"The address to listen on. Any but loopback needs {TOKEN_VARIABLE}.")
    port: int = option(8000, "0 picks a free one.", least=0, most=65535)
    max_body: int = option(1_000_000, "Most bytes in a request. A larger one gets 413.", least=1)
    max_queue: int = option(1024, "Most rows that may wait to be scored. Further requests get 503.", least=1)


class Listener(NamedTuple):
    """A checked address, with the token that requests to it need."""

    family: socket.AddressFamily
    address: tuple[Any, ...]
    token: str | None


def check_server(options: ServerOptions, token: str | None) -> Listener:
    """Raise unless the libraries are there, and the address is loopback or there is a token. Nothing is opened."""
    for module in ("fastapi", "fastapi_offline", "uvicorn"):
        require(module, "serve")
    token = find_token(token)
    try:
        # IPv4 comes first, since clients of `localhost` all try it.
        family, *_, address = min(socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM))
    except OSError, UnicodeError:
        raise FlagpromptError(f"the host {options.host!r} is not an address, nor the name of one") from None
    if token is None and not ip_address(address[0]).is_loopback:
        raise FlagpromptError(
            f"other machines could reach the host {options.host}, so it needs a token; set {TOKEN_VARIABLE} to a long "
            "random secret, which clients then send as a bearer token"
        )
    return Listener(family, address, token)


def find_token(given: str | None) -> str | None:
    """The caller's token, or else the environment's. An empty one is a slip, and never means that none is needed."""
    token = os.environ.get(TOKEN_VARIABLE) if given is None else given
    if token is not None and not re.fullmatch("[!-~]+", token):
        name = TOKEN_VARIABLE if given is None else "the token"
        raise FlagpromptError(f"{name} is empty, or has spaces or characters that an HTTP header can't carry")
    return token
