"""The append-only record of a search. All of its state is rebuilt from this."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from evolens.core.errors import EvolensError
from evolens.evolution.jobs import Job, Result

FORMAT_VERSION = 1


class Journal:
    """One JSON object a line, each with its `event` and the search's `elapsed` seconds.

    `start` names the data and the recipe, `graft` the input of a teacher's stages, `budget` opens
    a round of the search, `plan` lists the jobs of a generation or of a later stage, `result` ends
    a job, and `done` ends a round.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.identity: dict[str, Any] | None = None
        self.graft: dict[str, Any] | None = None
        self.elapsed = 0.0
        self.budget: dict[str, Any] | None = None
        self.round_start = 0.0
        self.generations: list[list[Job]] = []
        self.plans: dict[str, list[Job]] = {}  # this round's stages after the evolution
        self.results: dict[str, Result] = {}
        self.latencies: dict[str, float] = {}  # by genome
        self.done = False
        content = path.read_bytes() if path.exists() else b""
        self._valid_length = content.rfind(b"\n") + 1  # a crash can truncate the last line
        for line_number, line in enumerate(content[: self._valid_length].splitlines(), 1):
            try:
                if line.strip():
                    self._apply_event(json.loads(line))
            except (ValueError, KeyError, TypeError) as error:
                raise EvolensError(
                    f"line {line_number} of {path} is damaged ({error}): restore the file, "
                    "or delete that line and all after it"
                ) from None

    def find_differences(self, identity: Mapping[str, Any]) -> list[str]:
        """Describe each key in which `identity` differs from that of the `start` event."""
        stored, current = self.identity or {}, json.loads(json.dumps(identity))
        return [
            f"{key} was {stored[key]} and is now {current[key]}"
            for key in stored
            if key in current and stored[key] != current[key]
        ]

    def start(self, identity: Mapping[str, Any]) -> None:
        """Append the `start` event, or raise if the journal belongs to another `identity`."""
        if self.identity is None:
            self.append("start", 0.0, format=FORMAT_VERSION, identity=identity)
        elif differences := self.find_differences(identity):
            raise EvolensError(
                f"{self.path.parent} holds a search with other data or another recipe: "
                f"{'; '.join(differences)}. Undo that, or choose another --out."
            )

    def plan(self, stage: str, jobs: list[Job], elapsed: float) -> None:
        """Record jobs before any of them starts."""
        self.append("plan", elapsed, stage=stage, jobs=[asdict(job) for job in jobs])

    def record(self, result: Result, elapsed: float) -> None:
        """Record a job's result, without its weights."""
        fields = {key: value for key, value in asdict(result).items() if key != "weights"}
        self.append("result", elapsed, **fields)

    def append(self, event: str, elapsed: float, **fields: Any) -> None:
        """Append one event, and fsync it."""
        line = json.dumps({"event": event, "elapsed": round(elapsed, 3), **fields})
        with self.path.open("ab") as file:
            file.truncate(self._valid_length)
            self._valid_length += file.write(f"{line}\n".encode())
            file.flush()
            os.fsync(file.fileno())
        self._apply_event(json.loads(line))

    def _apply_event(self, fields: dict[str, Any]) -> None:
        event, self.elapsed = fields.pop("event"), fields.pop("elapsed")
        if event == "start":
            if fields["format"] > FORMAT_VERSION:
                raise EvolensError(f"{self.path} was written by a newer Evolens: upgrade")
            self.identity = fields["identity"]
        elif event == "graft":
            self.graft = fields
        elif event == "budget":
            self.round_start = fields.pop("round_start")
            self.budget, self.plans, self.done = fields, {}, False
        elif event == "plan":
            jobs = [Job(**job) for job in fields["jobs"]]
            if fields["stage"] == "evolve":
                self.generations.append(jobs)
            else:
                self.plans[fields["stage"]] = jobs
        elif event == "result":
            result = Result(Job(**fields.pop("job")), **fields)
            self.results[result.job.key] = result
            if result.latency_ms is not None:
                self.latencies[result.job.genome] = result.latency_ms
        elif event == "done":
            self.done = True
