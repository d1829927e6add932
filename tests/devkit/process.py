"""Servers as child processes on loopback."""

from __future__ import annotations

import os
import random
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from .tools import DEV_DIRECTORY

T = TypeVar("T")
ServerT = TypeVar("ServerT", bound="Server")
NOBODY_ID = 65534


def find_free_port() -> int:
    """Returns an unused port below the ephemeral range, so that no client socket takes it."""
    while True:
        port = random.SystemRandom().randrange(15000, 32000)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port


def wait_until(condition: Callable[[], T], description: str, timeout_seconds: float = 60) -> T:
    deadline = time.monotonic() + timeout_seconds
    while True:
        poll_start = time.monotonic()
        if result := condition():
            return result
        if time.monotonic() > deadline:
            raise TimeoutError(f"timed out after {timeout_seconds} s waiting for {description}")
        # An expensive condition is polled less often, so that it does not take the CPU from the work that it awaits.
        time.sleep(min(max(time.monotonic() - poll_start, 0.02), 0.25))


def create_temporary_directory(prefix: str) -> Path:
    (DEV_DIRECTORY / "run").mkdir(parents=True, exist_ok=True)
    directory = Path(tempfile.mkdtemp(prefix=f"{prefix}-", dir=DEV_DIRECTORY / "run"))
    directory.chmod(0o755)
    return directory


class Server:
    """A context manager that starts a server process. On exit, kills the process and deletes its directory."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.port = find_free_port()
        self.directory = create_temporary_directory(name)
        self.process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        raise NotImplementedError

    def is_ready(self) -> bool:
        raise NotImplementedError

    def spawn(self, command: Sequence[str | Path], env: dict[str, str], **options: Any) -> None:
        log_path = self.directory / "output.log"
        with open(log_path, "ab") as output:
            # A new session keeps Ctrl-C from reaching the server; the parent process stops it.
            process = self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=self.directory,
                env={**os.environ, **env},
                start_new_session=True,
                **options,
            )
        wait_until(lambda: process.poll() is not None or self.is_ready(), f"{self.name} to start", 180)
        if process.poll() is not None:
            raise RuntimeError(f"{self.name} did not start:\n{log_path.read_text()[-3000:]}")

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()

    def __enter__(self: ServerT) -> ServerT:
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        shutil.rmtree(self.directory, ignore_errors=True)
