"""Writes docs/reference/api.md from the docstrings. With --check, it fails if that is outdated.

The page is committed, so that the manual reads well without a build. No code is imported.
"""

import sys
import textwrap
from pathlib import Path

import griffe

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs/reference/api.md"
OPENING = """# Python API

This page is generated from the docstrings, so `help()` shows the same text. `make docs` writes it.
"""
# Each section's objects, under the names that users import, and after a colon their methods.
SECTIONS = {
    "DDP and FSDP2": [
        "ddp.compress",
        "ddp.GradientExchange: stats flush set_compression save_checkpoint load_checkpoint"
        " save_feedback load_feedback",
        "ddp.should_stop",
        "reducer.metrics.Stats: flat",
    ],
    "The Trainer and Lightning": ["ddp.transformers.compress", "ddp.lightning.CompressionCallback"],
    "Horovod": [
        "torch.DistributedOptimizer",
        "torch.distributed.Distributed: synchronize skip_synchronize",
        "torch.init",
        "torch.shutdown",
        "torch.join",
        "torch.broadcast_parameters",
        "torch.broadcast_optimizer_state",
        "torch.elastic.TorchState",
    ],
    "Other tools": [
        "LoadBalancingBatchSampler: weigh set_epoch state_dict load_state_dict",
        "CompressedAllreduce: __call__ start unsent",
        "reducer.op.Handle: done wait",
        "Codec: payload_bytes compress decompress",
        "parse_spec",
        "optim.SparseSGD",
        "optim.SparseAdamW",
    ],
}
# Users get these from a call, and never construct them.
RESULTS = {
    "GradientExchange": "GradientExchange",
    "Stats": "Stats",
    "Distributed": "The distributed optimizer",
    "Handle": "Handle",
}
LABELS = {"parameters": "Arguments", "attributes": "Attributes", "raises": "Raises"}


def signature_of(name, documented):
    words = []
    for parameter in documented.parameters:
        if parameter.kind is griffe.ParameterKind.keyword_only and "*" not in words:
            words.append("*")
        if parameter.kind is griffe.ParameterKind.var_keyword:
            words.append(f"**{parameter.name}")
            continue
        default = str(parameter.default or "").replace("Default.DEFAULT", "...")
        words += [parameter.name + f"={default}" * bool(default)] * (parameter.name != "self")
    return textwrap.fill(f"{name}({', '.join(words)})", 100, subsequent_indent="    ")


def paragraphs_of(documented):
    for section in documented.docstring.parse("google", warnings=False):
        kind = section.kind.value
        if kind == "text":
            yield section.value
        elif kind == "returns":
            yield "**Returns:** " + " ".join(item.description for item in section.value)
        else:
            yield f"**{LABELS[kind]}:**"
            items = ((getattr(i, "name", i.annotation), i.description) for i in section.value)
            yield "\n".join(f"- `{name}`: {text}".replace("\n", "\n  ") for name, text in items)


def describe(package, entry):
    path, _, methods = entry.partition(":")
    documented, name = package[path], path.rpartition(".")[2]
    yield f"### {RESULTS.get(name, f'hvd_sparse.{path}')}"
    if name not in (*RESULTS, "Codec"):
        yield f"```text\n{signature_of(name, documented)}\n```"
    yield from paragraphs_of(documented)
    for method in methods.split():
        yield f"#### `{signature_of(method, documented[method])}`"
        yield from paragraphs_of(documented[method])


def main():
    package, parts = griffe.load("hvd_sparse", search_paths=[ROOT]), [OPENING.strip()]
    for title, entries in SECTIONS.items():
        parts += [f"## {title}", *(part for entry in entries for part in describe(package, entry))]
    text = "\n\n".join(parts) + "\n"
    if sys.argv[1:] != ["--check"]:
        PAGE.write_text(text)
    elif PAGE.read_text() != text:
        sys.exit(f"{PAGE} differs from the docstrings. Run: make docs")


if __name__ == "__main__":
    main()
