"""Headless Chromium, for the status page."""

from __future__ import annotations

import os
import subprocess
import tempfile
from pathlib import Path

from . import tools

OFFLINE_OPTIONS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]


def install_chromium() -> Path:
    return tools.install_debian_packages("chromium", "chromium", "chromium-common")


def load_page(url: str, *options: str, dark: bool = False) -> subprocess.CompletedProcess[str]:
    """Loads `url` and runs its scripts for 2 s of virtual time. Console output goes to stderr."""
    install_directory = install_chromium()
    libraries = [
        *install_directory.glob("usr/lib/*-gnu"),
        *install_directory.glob("usr/lib/*-gnu/*/"),
        *install_directory.glob("lib/*-gnu"),
    ]
    with tempfile.TemporaryDirectory() as profile:
        command = [
            str(install_directory / "usr/lib/chromium/chromium"),
            "--headless",
            "--disable-gpu",
            f"--user-data-dir={profile}",
            *OFFLINE_OPTIONS,
        ]
        command += ["--no-sandbox"] if tools.IS_ROOT else []
        command += [
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            "--enable-logging=stderr",
            "--virtual-time-budget=2000",
        ]
        command += [f"--blink-settings=preferredColorScheme={int(not dark)}", *options, url]
        env = {**os.environ, "LD_LIBRARY_PATH": ":".join(map(str, libraries))}
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120, check=True)
