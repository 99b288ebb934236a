"""Accelerate, the Hugging Face Trainer and Lightning on two real ranks."""

import ast
import types
from pathlib import Path

import ranks

HERE = Path(__file__).parent
PARTS = ["framework_accelerate", "framework_trainer", "framework_lightning", "framework"]
# The names are read from the source, since importing the libraries would slow every worker.
CASES = [
    node.name.removeprefix("case_")
    for part in PARTS
    for node in ast.parse((HERE / f"{part}_cases.py").read_text()).body
    if isinstance(node, ast.FunctionDef) and node.name.startswith("case_")
]

SCRIPT = types.SimpleNamespace(__file__=HERE / "framework_cases.py")

test_on_two_ranks = ranks.as_tests("torchrun", 2, SCRIPT, cases=CASES, timeout=300)
