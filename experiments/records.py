"""An experiment's rows of figures: written as they come, read back, and printed as Markdown."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from experiments import machine
from experiments.command import ROOT

RESULTS = ROOT / "experiments" / "results"
IMAGES = ROOT / "docs" / "images"

Row = dict[str, Any]


@dataclass(frozen=True)
class Record:
    command: str
    hardware: dict[str, Any]
    versions: dict[str, str | None]
    rows: list[Row]

    @classmethod
    def collect(cls, path: Path, command: str, rows: Iterable[Row]) -> Record:
        """Draw on `rows`, and rewrite the file after each, so that a run cut short loses little."""
        record = cls(command, machine.hardware(), machine.versions(), [])
        for row in rows:
            record.rows.append(row)
            record._write(path)
        if record.rows:
            record.versions.update(machine.versions())
            record._write(path)
            print(f"Saved {path}")
        return record

    @classmethod
    def read(cls, path: Path) -> Record:
        return cls(**json.loads(path.read_text(encoding="utf-8")))

    @property
    def host(self) -> str:
        return f"{self.hardware['cores']} cores of {self.hardware['cpu']}"

    @property
    def all_right(self) -> bool:
        return not any(row.get("status") in ("wrong", "failed") for row in self.rows)

    def where(self, **fields: Any) -> list[Row]:
        """The rows with these values. One whose answer was wrong or missing is left out."""
        wanted = {"status": "ok", **fields}.items()
        return [row for row in self.rows if wanted <= {"status": "ok", **row}.items()]

    def distinct(self, field: str, **fields: Any) -> list[Any]:
        """The values that a field takes, in the order of their first rows."""
        return list(dict.fromkeys(row[field] for row in self.where(**fields) if field in row))

    def _write(self, path: Path) -> None:
        heading = "".join(
            f' "{name}": {json.dumps(getattr(self, name))},\n'
            for name in ("command", "hardware", "versions")
        )
        rows = ",\n".join(f"  {json.dumps(_rounded(row))}" for row in self.rows)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f'{{\n{heading} "rows": [\n{rows}\n ]\n}}\n', encoding="utf-8")


def markdown(headings: Sequence[str], lines: Iterable[Sequence[object]], text: int = 1) -> str:
    """A table whose first `text` columns align left, and the others right."""
    rule = ["---" if column < text else "--:" for column in range(len(headings))]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in (headings, rule, *lines))


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [_rounded(each) for each in value]
    return float(f"{value:.5g}") if isinstance(value, float) else value
