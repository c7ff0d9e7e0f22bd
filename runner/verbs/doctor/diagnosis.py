"""One line of the doctor's report."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Diagnosis:
    subject: str
    text: str
    status: Literal["ok", "note", "FAIL"] = "ok"
    """A note is worth knowing, and stops no run."""

    def __str__(self) -> str:
        return f"  {self.status:<5} {self.subject:<16} " + self.text.strip().replace("\n", "\n" + " " * 25)
