"""Ends `make mutate`: prints the share of mutants that the tests in this folder killed, and fails if it is too low."""

import json
import sys
from pathlib import Path

MIN_KILLED = 0.9

counts = json.loads(Path("mutants/mutmut-cicd-stats.json").read_text())
killed, total = counts["killed"] + counts["timeout"], counts["total"]
print(f"{killed} of {total} mutants were killed ({killed / total:.1%}). `mutmut show NAME` shows a survivor.")
sys.exit(killed / total < MIN_KILLED)
