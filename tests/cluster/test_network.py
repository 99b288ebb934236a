"""Fabric detection, on sysfs trees built here."""

from dataclasses import replace

import pytest

from hvd_sparse.cluster import interfaces, network, nodes, preferences, torch_network

ACTIVE, DOWN, INIT = "4: ACTIVE", "1: DOWN", "2: INIT"
IB, ROCE = "InfiniBand", "Ethernet"
HDR = {"mlx5_0:1": (ACTIVE, IB, 200)}
FILTERS = {f"{layer}_tcp_if_{kind}clude" for layer in ("btl", "oob") for kind in ("in", "ex")}


@pytest.fixture(autouse=True)
def open_mpi(monkeypatch):
    parameters = dict.fromkeys(["pml_ucx_tls", *FILTERS], "default")
    monkeypatch.setattr(preferences, "open_mpi_parameters", lambda: parameters)
    return parameters


@pytest.fixture
def node(tmp_path):
    def build(ports, interfaces=("lo", "eth0"), name="a", node_type="1: CA"):
        files = {f"net/{interface}/operstate": "up" for interface in interfaces}
        files["net/eth9/operstate"], files["net/bonding_masters"] = "down", ""
        for port, (state, layer, rate) in ports.items():
            device, number = port.split(":")
            files[f"infiniband/{device}/node_type"] = node_type
            attributes = {"state": state, "link_layer": layer, "rate": f"{rate} Gb/sec (4X)"}
            for attribute, text in attributes.items():
                files[f"infiniband/{device}/ports/{number}/{attribute}"] = text
        for path, text in files.items():
            (tmp_path / name / "class" / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name / "class" / path).write_text(f"{text}\n")
        return replace(nodes.this_node(tmp_path / name), name=name)

    return build


def settings(fabric, node, **chosen):
    return network.choose(fabric, [node], chosen).settings[node.name]


def test_infiniband(node):
    expected = {
        "OMPI_MCA_pml": "ucx",
        "OMPI_MCA_pml_ucx_tls": "any",
        "OMPI_MCA_pml_ucx_devices": "any",
        "OMPI_MCA_btl": "^openib,uct,ofi,usnic",
        "UCX_NET_DEVICES": "mlx5_0:1",
        "NCCL_IB_HCA": "=mlx5_0:1",
    }
    assert settings("auto", node(HDR)) == expected
    assert settings("ib", node(HDR)) == {**expected, "NCCL_NET": "IB"}


@pytest.mark.parametrize(
    ("ports", "kind", "names"),
    [
        ({"mlx4_0:1": (DOWN, IB, 56), "mlx4_0:2": (ACTIVE, IB, 56)}, IB, "mlx4_0:2"),
        ({"mlx5_10:1": (ACTIVE, IB, 9), "mlx5_2:1": (ACTIVE, IB, 9)}, IB, "mlx5_2:1,mlx5_10:1"),
        ({**HDR, "mlx5_1:1": (ACTIVE, IB, 56), "mlx5_2:1": (ACTIVE, ROCE, 400)}, IB, "mlx5_0:1"),
        ({"mlx5_0:1": (INIT, IB, 200), "rxe0:1": (ACTIVE, ROCE, 2.5)}, "RoCE", "rxe0:1"),
    ],
)
def test_the_fastest_active_ports_are_used(node, ports, kind, names):
    chosen = network.choose("auto", [node(ports)], {})
    assert chosen.description == f"{kind} ({names} on a)"
    assert chosen.settings["a"]["UCX_NET_DEVICES"] == names


def test_an_adapter_of_another_kind_is_left_to_mpi(node):
    assert settings("auto", node({"efa_0:1": (ACTIVE, "Unknown", 100)}, node_type="7: x")) == {}


@pytest.mark.parametrize(
    ("device", "driver", "node_type", "layer", "kind"),
    [
        ("hfi1_0", None, "1: CA", IB, "Omni-Path"),
        ("opap24s0", "hfi1", "1: CA", IB, "Omni-Path"),
        ("rdmap16s27", "efa", "7: unspecified", "Unknown", "EFA"),
    ],
)
def test_omni_path_and_efa_are_left_to_their_providers(
    node, tmp_path, device, driver, node_type, layer, kind
):
    if driver:
        (tmp_path / f"a/class/infiniband/{device}/device").mkdir(parents=True)
        (tmp_path / f"a/class/infiniband/{device}/device/driver").symlink_to(f"../{driver}")
    ports = {f"{device}:1": (ACTIVE, layer, 100), "mlx5_0:1": (ACTIVE, ROCE, 200)}
    host = node(ports, node_type=node_type)
    for choose in (network.choose, torch_network.choose):
        for fabric in ("auto", "ib"):
            chosen = choose(fabric, [host], {})
            assert chosen.settings == {"a": {}}
            assert chosen.description.startswith(f"{kind} ({device}:1 on a)")
            assert "own provider" in chosen.description
        assert choose("tcp", [host], {}).settings["a"]["NCCL_NET"] == "Socket"
        with pytest.raises(ValueError, match=f"a's port is {kind} and b's port is InfiniBand"):
            choose("ib", [host, node(HDR, name="b")], {})


@pytest.mark.parametrize(
    ("ports", "chosen", "reason"),
    [
        ({}, {}, "a has no InfiniBand or RoCE port"),
        ({"mlx5_0:1": (INIT, IB, 200)}, {}, "mlx5_0:1 is INIT; check the cable and the subnet"),
        (HDR, {"UCX_NET_DEVICES": "eth0"}, "UCX_NET_DEVICES=eth0 names no active port"),
        (HDR, {"OMPI_MCA_pml": "ob1"}, "OMPI_MCA_pml=ob1 is set"),
        (HDR, {"OMPI_MCA_pml": "^ucx"}, "rules UCX out"),
        (HDR, {"UCX_TLS": "tcp,sm"}, "no RDMA transport"),
        (HDR, {"UCX_TLS": "^ib"}, "no RDMA transport"),
        (HDR, {"HOROVOD_CPU_OPERATIONS": "GLOO"}, "Gloo has only TCP"),
    ],
)
def test_ib_fails_where_auto_falls_back(node, ports, chosen, reason):
    with pytest.raises(ValueError, match=reason):
        settings("ib", node(ports), **chosen)
    fallback = network.choose("auto", [node(ports)], chosen)
    assert reason in fallback.description
    assert set(fallback.settings["a"]) <= {"NCCL_IB_HCA"}


@pytest.mark.parametrize(
    "chosen", [{"NCCL_IB_DISABLE": "1"}, {"NCCL_NET": "Socket"}, {"OMPI_MCA_pml": "ob1,ucx"}]
)
def test_ib_refuses_settings_that_allow_tcp(node, chosen):
    with pytest.raises(ValueError, match=next(iter(chosen))):
        settings("ib", node(HDR), **chosen)


def test_an_open_mpi_without_ucx_leaves_the_ports_to_nccl(node, open_mpi):
    del open_mpi["pml_ucx_tls"]
    assert settings("auto", node(HDR)) == {"NCCL_IB_HCA": "=mlx5_0:1"}
    with pytest.raises(ValueError, match="built without UCX"):
        settings("ib", node(HDR))


def test_each_node_gets_its_own_ports(node):
    both = [node(HDR), node({"mlx5_3:1": (ACTIVE, IB, 100)}, name="b")]
    chosen = network.choose("ib", both, {}).settings
    assert [chosen[name]["UCX_NET_DEVICES"] for name in "ab"] == ["mlx5_0:1", "mlx5_3:1"]


@pytest.mark.parametrize("port", [(DOWN, IB, 200), (ACTIVE, ROCE, 200)])
def test_one_odd_node_decides_for_all(node, port):
    both = [node(HDR), node({"mlx5_0:1": port}, name="b")]
    expected = {"NCCL_IB_DISABLE": "1"}
    assert network.choose("auto", both, {}).settings == {"a": expected, "b": expected}
    with pytest.raises(ValueError, match=r"b has no active port|b's port is Ethernet"):
        network.choose("ib", both, {})


def test_tcp_leaves_the_ports_alone(node):
    assert settings("tcp", node(HDR)) == {
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "^openib,uct,ofi,usnic",
        "UCX_TLS": "^ib",
        "NCCL_IB_DISABLE": "1",
    }


def test_the_users_settings_are_kept(node, tmp_path):
    (tmp_path / ".nccl.conf").write_text("# NCCL_NET=Socket\nNCCL_IB_HCA==mlx5_7\n")
    (tmp_path / ".openmpi").mkdir()
    (tmp_path / ".openmpi/mca-params.conf").write_text("opal_common_ucx_tls = rc_verbs # ours\n")
    environ = {"HOME": str(tmp_path), "UCX_NET_DEVICES": "mlx5_1:1", "UCX_TLS": "rc_x,sm"}
    slower = {"mlx5_1:1": (ACTIVE, IB, 56)}
    chosen = network.choose("ib", [node(HDR | slower)], preferences.chosen_settings(environ))
    assert "mlx5_1:1" in chosen.description
    ours = {"OMPI_MCA_pml", "OMPI_MCA_pml_ucx_devices", "OMPI_MCA_btl", "NCCL_NET"}
    assert set(chosen.settings["a"]) == ours


def test_private_networks_are_skipped(node, open_mpi):
    private = ["br-0123456789ab", "cni0", "docker0", "veth12ab", "virbr0"]
    host = node({}, ["lo", "br0", "ib0", *private])
    skipped = ",".join(["lo", *private])
    nccl = {"NCCL_SOCKET_IFNAME": f"^={skipped}"}
    assert settings("auto", host) == {"OMPI_MCA_btl_tcp_if_exclude": skipped, **nccl}
    assert settings("auto", host, OMPI_MCA_pml="ucx")["UCX_NET_DEVICES"] == "br0,ib0"
    # Open MPI would refuse both lists at once.
    assert settings("auto", host, OMPI_MCA_btl_tcp_if_include="ib0") == nccl
    open_mpi["btl_tcp_if_include"] = "file (/etc/openmpi/openmpi-mca-params.conf:9)"
    assert settings("auto", host) == nccl


def test_mpiruns_daemons_skip_them_too(node, open_mpi, monkeypatch):
    host = node({}, ["eth0", "cni0", "docker0", "veth1"])
    skipped = {"OMPI_MCA_oob_tcp_if_exclude": "lo,cni0,docker0,veth1"}
    assert network.daemon_interface_filter(host, {}) == skipped

    del open_mpi["oob_tcp_if_exclude"]  # Open MPI 5
    prte = {"prte_if_include": "default", "prte_if_exclude": "default"}
    monkeypatch.setattr(preferences, "prte_parameters", lambda: prte)
    for addressed, name in [(["cni0", "docker0"], "docker0"), (["cni0"], "cni0")]:
        monkeypatch.setattr(interfaces, "addresses", dict.fromkeys(addressed).copy)
        assert network.daemon_interface_filter(host, {}) == {"PRTE_MCA_prte_if_exclude": name}
    assert network.daemon_interface_filter(host, {"OMPI_MCA_prte_if_include": "eth0"}) == {}
    prte["prte_if_include"] = "file"
    assert network.daemon_interface_filter(host, {}) == {}


def test_a_nodes_only_network_is_never_skipped(node):
    assert settings("auto", node({}, ["lo", "veth0"])) == {}
