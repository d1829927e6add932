"""Runs the core's simulator."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from .build import TARGET_DIRECTORY, run_command
from .tools import ROOT, print_status


class PlantedBug(NamedTuple):
    """Replaces `original_code` by `mutated_code` in the file at `path`, relative to the repository."""

    path: str
    original_code: str
    mutated_code: str

    def apply(self, source_tree: Path) -> None:
        source_file = source_tree / self.path
        code = source_file.read_text()
        if self.original_code not in code:
            raise SystemExit(f"{self.path} no longer contains `{self.original_code}`; update the planted bug")
        source_file.write_text(code.replace(self.original_code, self.mutated_code))


# The torture test plants these too.
ENGINE_BUGS = {
    "invalidations are not stored": PlantedBug(
        "host/core/src/lookup/invalidations.rs",
        "transaction.put(Keyspace::Invalidations, lookup_key, &encode(&self.version));",
        "let _ = encode(&0);",
    ),
    "the outbox is forgotten at a restart": PlantedBug(
        "host/core/src/outbox/segments.rs", "outbox.publish(segment);", ""
    ),
}
RESTORE_BUGS = {
    "a restored state is not detected": PlantedBug(
        "host/core/src/dataflow/sink_events.rs", "check_run_token(dataflow, id, run_token)?;", ""
    ),
}


def run_simulator(source_tree: Path, first_seed: int, run_count: int) -> int:
    """Returns the exit code, which is 1 if a run has failed."""
    options = ["--quiet", "--locked", "--profile=simulator", "--package=rowmill-core", "--features=simulator"]
    run_command("cargo", "build", *options, cwd=source_tree, env={"CARGO_TARGET_DIR": str(TARGET_DIRECTORY)})
    command = [str(TARGET_DIRECTORY / "simulator" / "simulate"), str(first_seed), str(run_count)]
    return subprocess.run(command, timeout=60 + run_count // 10).returncode


def check_planted_bugs(first_seed: int, run_count: int) -> None:
    """Fails unless the simulator detects each bug, in a copy of the source tree."""
    for description, bug in (ENGINE_BUGS | RESTORE_BUGS).items():
        print_status(f"planted bug: {description}")
        with tempfile.TemporaryDirectory() as directory:
            source_tree = Path(directory) / "tree"
            shutil.copytree(ROOT, source_tree, symlinks=True, ignore=shutil.ignore_patterns("target", ".*"))
            bug.apply(source_tree)
            try:
                exit_code = run_simulator(source_tree, first_seed, run_count)
            finally:
                # Cargo identifies the crate by its relative path, and would take this build for the original's.
                os.utime(ROOT / bug.path)
        if exit_code != 1:
            raise SystemExit(f"the simulator has not detected that {description}")
