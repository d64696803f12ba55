"""Counts for the whole process, which `pypto-ops run` reports."""

from dataclasses import dataclass


@dataclass
class Tally:
    launches: int = 0
    findings: int = 0

    def count_launch(self) -> None:
        self.launches += 1


tally = Tally()
