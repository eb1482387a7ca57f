"""Runs the Python blocks of a page of the manual as a user's script."""

import re
import subprocess
import sys
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def code_of(page):
    blocks = re.findall(r"^```python\n(.*?)^```", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE)
    assert blocks
    return "\n\n".join(blocks)


def run_page(page, folder, then=""):
    (folder / "script.py").write_text(f"{code_of(page)}\n{then}")
    done = subprocess.run([sys.executable, "script.py"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
