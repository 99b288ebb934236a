"""Whatever is in the folder, `load_feedback` loads the save, or raises and changes nothing."""

import json
import math
import shutil

import internals
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from inprocess import in_threads, on_ranks
from ranks import digest
from safetensors import safe_open
from saves import INDEX, rewrite
from trainee import Ledger

from hvd_sparse import FeedbackError

SHAPES = {"w": (96, 128), "b": (5,)}
FILES = st.sampled_from([INDEX, *(f"*/rank-0000{rank}.safetensors" for rank in range(3))])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=5,
)
examples = settings(max_examples=25, deadline=None)


class Scene:
    """Two ranks in mid-run, and a save that three ranks made."""

    def __init__(self, folder):
        self._original, self.folder = folder / "original", folder / "copy"

        def trained(transport, steps):
            ledger = Ledger(SHAPES, transport)
            ledger.feed(transport.rank, transport.size, steps)
            return ledger

        on_ranks(lambda w: trained(w, range(2)).optimizer.save_feedback(self._original), "abc")
        self._ledgers = on_ranks(lambda transport: trained(transport, range(5, 8)), "ab")
        self._own = folder / "own"
        self._on_each(lambda optimizer: optimizer.save_feedback(self._own))
        self._before = self._state()
        self._on_each(lambda optimizer: optimizer.load_feedback(self._original))
        self._loaded = self._state()
        assert self._loaded != self._before

    def fresh_file(self, pattern):
        shutil.rmtree(self.folder, ignore_errors=True)
        shutil.copytree(self._original, self.folder)
        [path] = self.folder.glob(pattern)
        return path

    def load(self):
        """Returns the error that all ranks raised, or None if all loaded the true save."""

        def attempt(optimizer):
            optimizer.load_feedback(self._own)
            try:
                optimizer.load_feedback(self.folder)
            except FeedbackError as error:
                return str(error)

        [message] = set(self._on_each(attempt))
        assert self._state() == (self._before if message else self._loaded)
        return message

    def _on_each(self, work):
        return in_threads(lambda ledger: work(ledger.optimizer), self._ledgers)

    def _state(self):
        def of(optimizer):
            step, order, feedback = internals.state_of(optimizer)
            pieces = sorted((p.role, p.start, digest([p.values])) for p in feedback["w"])
            return step, order, pieces

        return [of(ledger.optimizer) for ledger in self._ledgers]


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    return Scene(tmp_path_factory.mktemp("damage"))


@pytest.mark.parametrize("pattern", [INDEX, "*/rank-00001.safetensors"])
def test_another_writers_file_loads_and_may_have_more_fields(scene, pattern):
    rewrite(scene.fresh_file(pattern), contents={"comment": "hello"}, producer="someone")
    assert scene.load() is None


def test_an_index_needs_no_settings(scene):
    path = scene.fresh_file(INDEX)
    with safe_open(path, "pt") as file:
        contents = json.loads(file.metadata()["contents"])
    del contents["settings"]
    rewrite(path, text=json.dumps(contents))
    assert scene.load() is None


@examples
@given(pattern=FILES, data=st.data())
def test_a_truncated_or_lengthened_file(scene, pattern, data):
    path = scene.fresh_file(pattern)
    whole = path.read_bytes()
    shorter = st.integers(0, len(whole) - 1).map(lambda size: whole[:size])
    path.write_bytes(data.draw(shorter | st.binary(min_size=1).map(whole.__add__)))
    assert f"{path} is truncated" in scene.load()


@settings(examples, max_examples=60)
@given(pattern=FILES, data=st.data(), bit=st.integers(0, 7))
def test_a_flipped_bit(scene, pattern, data, bit):
    path = scene.fresh_file(pattern)
    damaged = bytearray(path.read_bytes())
    header_bytes = 8 + int.from_bytes(damaged[:8], "little")
    place = data.draw(st.integers(0, header_bytes - 1) | st.integers(0, len(damaged) - 1))
    damaged[place] ^= 1 << bit
    path.write_bytes(damaged)
    assert str(path) in scene.load()


@examples
@given(pattern=FILES, body=st.binary() | JSON.map(lambda value: json.dumps(value).encode()))
def test_a_foreign_file(scene, pattern, body):
    path = scene.fresh_file(pattern)
    path.write_bytes(len(body).to_bytes(8, "little") + body)
    assert str(path) in scene.load()


@examples
@given(pattern=FILES, text=st.text() | JSON.map(json.dumps) | st.just("[" * 100_000))
def test_crafted_contents(scene, pattern, text):
    path = scene.fresh_file(pattern)
    rewrite(path, text=text)
    assert str(path) in scene.load()


def is_count(value):
    return type(value) is int and 0 <= value < 2**63


WRONG_FIELDS = {
    "save": JSON | st.sampled_from(["..", "../original", "/", f"feedback-ranks-{'0' * 32}"]),
    "ranks": (JSON | st.integers(0, 2**64)).filter(lambda ranks: ranks != 3),
    "step": JSON.filter(lambda step: not is_count(step)) | st.just(2**63),
    "order": JSON.filter(lambda order: not isinstance(order, list)) | st.just(["w", 1]),
    "shapes": JSON | JSON.map(lambda shape: {"w": shape}) | st.just({"w": [2**62] * 50}),
    "settings": JSON.filter(lambda value: not isinstance(value, dict)),
}


@pytest.mark.parametrize("field", WRONG_FIELDS)
@settings(examples, max_examples=12)
@given(data=st.data())
def test_a_crafted_index(scene, field, data):
    rewrite(scene.fresh_file(INDEX), contents={field: data.draw(WRONG_FIELDS[field])})
    assert scene.load() is not None


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_index_that_leaves_ranks_out(scene, ranks):
    rewrite(scene.fresh_file(INDEX), contents={"ranks": ranks})
    assert "belongs to another save or rank" in scene.load()


@pytest.mark.parametrize(
    ("key", "values", "cause"),
    [
        ("carrier/0/other", torch.ones(1), "fits no parameter"),
        ("carrier/5/b", torch.ones(1), "fits no parameter"),
        ("carrier/-1/b", torch.ones(1), "fits no parameter"),
        (f"carrier/{10**30}/b", torch.ones(1), "fits no parameter"),
        ("momentum/1/b", torch.ones(5), "fits no parameter"),
        ("basis/0/other", torch.ones(1), "fits no parameter"),
        ("basis/0/b", torch.tensor([math.nan]), "inf or NaN"),
        ("unknown/0/b", torch.ones(1), "fits no parameter"),
        ("b", torch.ones(5), "fits no parameter"),
        ("loose/0/b", torch.ones(1, 5), "fits no parameter"),
        ("loose/0/b", torch.ones(()), "fits no parameter"),
        ("loose/0/b", torch.ones(5, dtype=torch.bfloat16), "not float32"),
        ("loose/0/b", torch.ones(5, dtype=torch.int32), "not float32"),
        ("loose/0/b", torch.tensor([0, math.nan]), "inf or NaN"),
        ("loose/0/b", torch.tensor([-math.inf]), "inf or NaN"),
    ],
)
def test_a_crafted_tensor(scene, key, values, cause):
    rewrite(scene.fresh_file("*/rank-00001.safetensors"), tensors={key: values})
    assert cause in scene.load()


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"version": "4"}, "version 4, from a newer release; this one reads up to 3. Upgrade"),
        ({"version": "0"}, "damaged"),
        ({"version": "one"}, "damaged"),
        ({"format": "pt"}, "is foreign"),
    ],
)
def test_another_version_or_format(scene, metadata, cause):
    rewrite(scene.fresh_file(INDEX), **metadata)
    assert cause in scene.load()


def test_files_that_swapped_places(scene):
    path = scene.fresh_file("*/rank-00002.safetensors")
    shutil.copy(path.with_name("rank-00000.safetensors"), path)
    assert "belongs to another save or rank" in scene.load()


@pytest.mark.parametrize("pattern", [INDEX, "*/rank-00002.safetensors"])
def test_a_missing_file_or_a_folder_in_its_place(scene, pattern):
    path = scene.fresh_file(pattern)
    path.unlink()
    assert f"{path} is missing" in scene.load()
    path.mkdir()
    assert f"{path} is missing" in scene.load()
