"""The manual builds, its links lead somewhere, and its reference is that of the docstrings."""

import re
import subprocess
import sys

import launch
import pytest
from markdown.extensions.toc import slugify

ROOT = launch.TESTS.parent


def test_the_site_builds_with_no_broken_link(tmp_path):
    done = launch.run([sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path], cwd=ROOT)
    assert done.returncode == 0, done.stdout


def test_the_reference_is_up_to_date():
    done = launch.run([sys.executable, ROOT / "scripts/write_reference.py", "--check"])
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("page", ["README.md", "CONTRIBUTING.md", "CHANGELOG.md"])
def test_the_links_of_a_page_outside_the_site(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text())
    assert links
    for target, anchor in links:
        path = ROOT / (target or page)
        assert path.exists(), target
        headings = re.findall("^#+ (.*)", path.read_text(), re.M) if anchor else []
        assert anchor in ["", *(slugify(heading, "-") for heading in headings)], (target, anchor)


def test_every_page_and_example_that_is_named_exists():
    pattern = r"\b(docs/[a-z/-]+\.md|examples/[a-z_]+\.py)"
    folders = ["hvd_sparse", "csrc", "slurm", "scripts", "docs", "examples", "Makefile"]
    named = subprocess.check_output(["grep", "-rhoIE", pattern, *folders], cwd=ROOT, text=True)
    assert [name for name in set(named.split()) if not (ROOT / name).exists()] == []
