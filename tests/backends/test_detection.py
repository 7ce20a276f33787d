import os

import pytest
from support.machines import V5E

from tpu_magic.backends.detection import Tpu, chip_holder, find_tpu

pytestmark = pytest.mark.once

COLAB = {"COLAB_TPU_1VM": "1", "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1"}
KAGGLE = {"KAGGLE_KERNEL_RUN_TYPE": "Interactive", "ISTPUVM": "1"}


@pytest.mark.parametrize(
    ("device", "subsystem", "generation"),
    [
        ("0x0027", "0x004e", "v2"),
        ("0x0027", "0x004f", "v3"),
        ("0x005e", "0x0000", "v4"),
        ("0x0063", "0x0000", "v5e"),
        ("0x0062", "0x0000", "v5p"),
        ("0x006f", "0x0000", "v6e"),
        ("0x0076", "0x0000", "7x"),
    ],
)
def test_a_cloud_vm_is_found_by_its_pci_bus_alone(machine, device, subsystem, generation):
    machine.plug("0x0042")  # Google's network card.
    machine.plug(device, subsystem, count=4)
    assert find_tpu() == Tpu("Cloud TPU VM", generation)


@pytest.mark.parametrize("bus_is_visible", [True, False])
@pytest.mark.parametrize(
    ("variables", "announced", "device", "expected"),
    [
        (COLAB, "v5e-1", V5E, Tpu("Colab", "v5e")),
        (COLAB, "v6e-1", "0x006f", Tpu("Colab", "v6e")),
        (KAGGLE, "v5litepod-8", V5E, Tpu("Kaggle", "v5e")),
    ],
)
def test_hosted_notebooks_need_no_address(
    machine, variables, announced, device, expected, bus_is_visible
):
    machine.env.update(variables, TPU_ACCELERATOR_TYPE=announced)
    if bus_is_visible:
        machine.plug(device)
    assert find_tpu() == expected


@pytest.mark.parametrize("address", ["127.0.0.1:8470", "grpc://127.0.0.1:8470"])
def test_a_node_is_found_by_its_address(machine, address):
    machine.env["COLAB_TPU_ADDR"] = address
    assert find_tpu() == Tpu("TPU node", address="127.0.0.1:8470")


def test_a_local_chip_wins_over_a_leftover_address(machine):
    machine.env["COLAB_TPU_ADDR"] = "127.0.0.1:8470"
    machine.plug(V5E)
    assert find_tpu() == Tpu("Cloud TPU VM", "v5e")


@pytest.mark.parametrize(("names", "hosts"), [("localhost", 1), ("a,b,c,d", 4), ("", 1)])
def test_the_hosts_of_a_pod_are_counted(machine, names, hosts):
    machine.plug(V5E)
    machine.env["TPU_WORKER_HOSTNAMES"] = names
    assert find_tpu().hosts == hosts


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"COLAB_TPU_1VM": ""},
        {"COLAB_TPU_1VM": "", "TPU_ACCELERATOR_TYPE": "v5e-1"},
        {"COLAB_TPU_1VM": "1", "TPU_ACCELERATOR_TYPE": ""},
        {"COLAB_TPU_ADDR": ""},
        {"TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1"},
        {"TPU_SKIP_MDS_QUERY": "1"},
        {"TPU_NAME": "mine", "TPU_WORKER_ID": "0"},
        KAGGLE,
    ],
    ids=str,
)
def test_false_signs_in_the_environment(machine, variables):
    machine.env.update(variables)
    assert find_tpu() is None


def test_false_signs_on_the_bus(machine, tmp_path):
    machine.plug("0x0042")
    machine.plug("0x0027", "0x0001")
    machine.plug(V5E, vendor="0x10de")
    (tmp_path / "pci" / "unreadable").mkdir()
    assert find_tpu() is None


def test_jax_platforms_does_not_hide_the_chip_from_us(machine):
    machine.plug(V5E)
    machine.env["JAX_PLATFORMS"] = "cpu"
    assert find_tpu().generation == "v5e"


@pytest.mark.parametrize("chip", ["/dev/accel0", "/dev/vfio/3"])
def test_the_holder_of_the_chip_shows_in_its_links(machine, chip):
    machine.open_in_process(1, "/dev/null")
    machine.open_in_process(1, "/dev/vfio/vfio")
    assert chip_holder() is None
    machine.open_in_process(os.getpid() + 1, chip)
    assert chip_holder() == os.getpid() + 1


@pytest.mark.parametrize("chip", ["/dev/accel0", "/dev/vfio/0"])
def test_workers_with_chips_of_their_own_do_not_hold_each_others(machine, chip):
    machine.open_in_process(os.getpid() + 1, chip)
    machine.env["TPU_VISIBLE_CHIPS"] = "2,3"
    assert chip_holder() is None
    machine.open_in_process(os.getpid() + 2, "/dev/accel3")
    assert chip_holder() == os.getpid() + 2


def test_we_are_not_another_process(machine):
    machine.open_in_process(os.getpid(), "/dev/accel0")
    assert chip_holder() is None
