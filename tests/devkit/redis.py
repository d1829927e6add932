"""A Redis server."""

from __future__ import annotations

from collections.abc import Sequence

import redis
import redis.backoff
import redis.retry

from . import tools
from .process import Server


class Redis(Server):
    def __init__(self, options: Sequence[str] = ()) -> None:
        self.program = tools.install_conda_environment("redis") / "bin" / "redis-server"
        super().__init__("redis")
        self.options = list(options)
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis("127.0.0.1", self.port, retry=redis.retry.Retry(redis.backoff.NoBackoff(), 0))

    def start(self) -> None:
        self.spawn([self.program, "--bind", "127.0.0.1", "--port", str(self.port), "--save", "", *self.options], {})

    def is_ready(self) -> bool:
        try:
            return bool(self.client.ping())
        except redis.AuthenticationError:
            return True
        except redis.ConnectionError:
            return False
