"""Sends requests to the archfit that started this process. `install/channel.py` answers them."""

import json
import os
import sys
from multiprocessing.connection import Connection
from typing import Any

_connections: "list[Connection[Any, Any]]" = []


def connect(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    _connections.append(Connection(descriptor))


def ask(topic: str, **details: object) -> Any:
    sys.stdout.flush()
    _connections[0].send_bytes(json.dumps([topic, details], default=os.fspath).encode())
    return json.loads(_connections[0].recv_bytes())
