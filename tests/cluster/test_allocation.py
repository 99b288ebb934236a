"""Reading a job's hosts and slots from an allocation or a hostfile."""

import time

import pytest

from hvd_sparse.cluster import hosts
from hvd_sparse.launcher import launched_tasks


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("gpu[01-03,07]", "gpu01 gpu02 gpu03 gpu07"),
        ("a,b[9-10],c.lab", "a b9 b10 c.lab"),
        ("r[1-2]n[099-100]-ib", "r1n099-ib r1n100-ib r2n099-ib r2n100-ib"),
    ],
)
def test_node_lists(text, names):
    assert hosts.expand_names(text) == names.split()


def test_an_allocation():
    environ = {"SLURM_JOB_NODELIST": "gpu[01-03,07]", "SLURM_TASKS_PER_NODE": "2(x3),1"}
    assert hosts.allocation(environ) == {"gpu01": 2, "gpu02": 2, "gpu03": 2, "gpu07": 1}
    assert hosts.allocation({}) is None


@pytest.mark.parametrize(
    ("nodes", "tasks", "message"),
    [
        ("a[1-2]", "2(x3)", "2 nodes do not fit"),
        ("a[2-1]", "1", "not a list of ranges"),
        ("a[1-99999999999999999999]", "1", "not a list of ranges"),
        ("a[1-2", "1", "not a host's name"),
        ("a", "2x3", "not a list of counts"),
    ],
)
def test_a_damaged_allocation(nodes, tasks, message):
    with pytest.raises(ValueError, match=message):
        hosts.allocation({"SLURM_JOB_NODELIST": nodes, "SLURM_TASKS_PER_NODE": tasks})


@pytest.mark.parametrize(
    "data",
    [
        b"a slots=2\nb slots=1\n",
        b"a:2\nb:1",
        b"a\nb\nA\n",
        b"a 2\rb 1\r",
        b"\xef\xbb\xbf# caf\xc3\xa9\r\n\r\n  a\tSlots = 2 max_slots=8 # big\r\nb \r\n",
        "a\u00a0slots=2\r\nb : 1\r\n".encode("utf-16"),
        "\ufeffa:2\nb\n".encode("utf-16-be"),
        "a:2\nb\n".encode("utf-16-le"),
        b"a max-slots=2\nb\n",
    ],
)
def test_hostfiles_as_people_save_them(tmp_path, data):
    (tmp_path / "hosts").write_bytes(data)
    assert list(hosts.read_hostfile(tmp_path / "hosts").items()) == [("a", 2), ("b", 1)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# none\n", "names no host"),
        ("a:1\nb slots=two", "line 2: expected `HOST slots=N`"),
        ("a:0", "line 1: a host needs at least one slot"),
        ("a:2\nb\na:2", "line 3: a is listed twice"),
        ("a\na:2", "line 2: a is listed twice"),
        ("a,2", "line 1: expected one host"),
        ("a,b:2", "line 1: expected one host"),
        ("me@a:2", "ssh/config"),
        ("-v:1", "not a host's name"),
        ("a;b", "not a host's name"),
        ("node\u20131", r"line 1: 'node\\u20131' is not a host's name, which has only ASCII"),
    ],
)
def test_bad_hostfiles_are_explained(tmp_path, text, message):
    (tmp_path / "hosts").write_text(text, encoding="utf-8")
    with pytest.raises(ValueError, match=message):
        hosts.read_hostfile(tmp_path / "hosts")


def test_a_hostfile_in_another_encoding_is_explained(tmp_path):
    (tmp_path / "hosts").write_text("a # caf\u00e9\n", encoding="cp1252")
    with pytest.raises(ValueError, match=r"not UTF-8 or UTF-16 .*byte 0xe9.* Save it as UTF-8"):
        hosts.read_hostfile(tmp_path / "hosts")


@pytest.mark.parametrize("separator", ["\n", ","])
def test_a_hostfile_takes_linear_time(tmp_path, separator):
    def cpu_seconds(count):
        (tmp_path / "hosts").write_text(separator.join(f"node{i}" for i in range(count)))
        began = time.process_time()
        assert len(hosts.read_hostfile(tmp_path / "hosts")) == count
        return time.process_time() - began

    few, many = (min(cpu_seconds(count) for _ in range(3)) for count in (250, 8000))
    assert many < 6 * 32 * few  # quadratic time would be 32 * 32 times as long


def test_fewer_ranks_fill_the_first_hosts():
    assert hosts.first_ranks({"a": 2, "b": 2, "c": 2}, 3) == {"a": 2, "b": 1}
    with pytest.raises(ValueError, match="more than the 2 slots"):
        hosts.first_ranks({"a": 2}, 3)


def test_the_innermost_launcher_counts():
    batch = {"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}
    step = {**batch, "SLURM_STEP_NUM_TASKS": "2"}
    mpirun = {**step, "OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "1"}
    assert launched_tasks(batch) is None
    assert launched_tasks(step)[:2] == ("srun", 2)
    assert launched_tasks(mpirun)[:2] == ("mpirun", 1)
