"""Every device is listed once, and having none is no error."""

import functools
import struct
import sys
from types import SimpleNamespace

import pyopencl as cl
import pytest
from processes import Script

import hetmm
from hetmm.engines.opencl import discovery


@pytest.fixture
def listing(monkeypatch, pocl_pair):
    """`listing(platforms)` is what `hetmm.devices()` gives where the loader has those."""

    real_query = discovery._query

    def query(card, name, size):
        return card.answers.get(name) if isinstance(card, Card) else real_query(card, name, size)

    def devices(platforms):
        with monkeypatch.context() as patch:
            patch.setattr(cl, "get_platforms", lambda: platforms)
            patch.setattr(discovery, "_survey", functools.cache(discovery._survey.__wrapped__))
            patch.setattr(discovery, "_query", query)
            return hetmm.devices()

    return devices


class Card:
    """A device under a handle of its own, as a second driver would list it."""

    def __init__(self, bus):
        self.answers = {}
        self._real = cl.get_platforms()[0].get_devices()[0]
        self.int_ptr, self.extensions = id(self), "cl_nv_device_attribute_query"
        self.pci_domain_id_nv, self.pci_bus_id_nv, self.pci_slot_id_nv = 0, bus, 0
        self.compute_capability_major_nv, self.compute_capability_minor_nv = 7, 0

    def __getattr__(self, name):
        return getattr(self._real, name)


class AmdCard(Card):
    """Its driver does not tell the PCI domain."""

    def __init__(self, bus):
        super().__init__(bus)
        self.type, self.extensions = cl.device_type.GPU, "cl_amd_device_attribute_query"
        self.topology_amd = SimpleNamespace(bus=bus, device=0, function=0)
        self.board_name_amd = "Radeon"


def gpu(platform, vendor=0x1002, name="gfx1030", pci=None, uuid=None, luid=None):
    """A card that answers Khronos's queries, as far as it is given answers."""
    card = Card(bus=0)
    card.type, card.vendor_id, card.name = cl.device_type.GPU, vendor, name
    card.platform = SimpleNamespace(name=platform)
    card.extensions = "cl_khr_pci_bus_info " * bool(pci) + "cl_khr_device_uuid" * bool(uuid or luid)
    card.answers = {0x106A: uuid, 0x106C: bytes([bool(luid)]), 0x106D: luid}
    card.answers[0x410F] = pci and struct.pack("4I", *pci)
    return card


def platform_of(*devices):
    return SimpleNamespace(get_devices=lambda: devices)


def test_a_driver_listed_twice_adds_no_device(listing):
    assert listing(cl.get_platforms() * 2) == hetmm.devices()


def test_two_devices_of_one_name_stay_two(pocl_pair):
    assert len({hetmm.devices()[index].name for index in pocl_pair}) == 1


def test_cards_are_told_apart_by_their_address(listing):
    assert len(listing([platform_of(Card(bus=1)), platform_of(Card(bus=1))])) == 1
    cards = listing([platform_of(Card(bus=1), AmdCard(bus=0x3B))])
    assert {card.address for card in cards} == {"0000:01:00.0", "3b:00.0"}


@pytest.mark.parametrize("card", [Card, AmdCard])
@pytest.mark.parametrize("drivers", [1, 2])
def test_cards_of_one_platform_stay_apart_though_their_addresses_agree(listing, card, drivers):
    platforms = [platform_of(*(card(bus=1) for _ in range(4))) for _ in range(drivers)]
    assert [device.index for device in listing(platforms)] == [0, 1, 2, 3]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("own", "other", "expected"),
    [
        ([{"pci": (0, 3, 0, 0)}], [("rusticl", {"pci": (0, 3, 0, 0)})], ["own"]),
        ([{"pci": (0, 3, 0, 0)}], [("rusticl", {"pci": (1, 3, 0, 0)})], ["own", "rusticl"]),
        ([{"uuid": b"a"}], [("second", {"uuid": b"a"})], None),
        ([{"uuid": b"a"}], [("second", {"uuid": b"b"})], ["own", "second"]),
        ([{"luid": b"a"}], [("OpenCLOn12", {"luid": b"a"})], ["own"]),
        ([{"luid": b"a"}], [("OpenCLOn12", {"luid": b"b"})], ["OpenCLOn12", "own"]),
        ([{"pci": (0, 3, 0, 0)}], [("OpenCLOn12", {"name": "Radeon"})], ["own"]),
        ([{}], [("OpenCLOn12", {}), ("OpenCLOn12", {"vendor": 0x8086})], ["OpenCLOn12", "own"]),
        ([{}], [("OpenCLOn12", {}), ("OpenCLOn12", {})], ["OpenCLOn12", "own"]),
        ([{}, {}], [("Clover", {}), ("Clover", {})], ["own", "own"]),
    ],
)
def test_a_card_under_two_drivers_is_listed_once_by_its_vendors(
    listing, own, other, expected, order
):
    cards = [gpu("own", **x) for x in own], [gpu(platform, **x) for platform, x in other]
    found = sorted(x.platform for x in listing([platform_of(*x) for x in cards[::order]]))
    assert found == expected if expected else len(found) == 1


def test_amds_own_address_is_matched_with_khronoss(listing):
    rusticl = platform_of(gpu("rusticl", pci=(1, 0xC3, 0, 0)))
    assert len(listing([rusticl, platform_of(AmdCard(bus=0xC3 - 256))])) == 1
    assert len(listing([rusticl, platform_of(AmdCard(bus=4))])) == 2


def test_the_loader_answers_queries_that_pyopencl_lacks(pocl_pair):
    handle = cl.get_platforms()[0].get_devices()[0]
    answer = discovery._query(handle, cl.device_info.VENDOR_ID, 4)
    assert struct.unpack("I", answer) == (handle.vendor_id,)
    assert discovery._query(handle, 0, 4) is None


def test_a_broken_driver_hides_no_other(listing):
    def fail():
        raise cl.RuntimeError("the card has fallen off the bus")

    broken = SimpleNamespace(name="broken", get_devices=fail)
    assert listing([broken, *cl.get_platforms()]) == hetmm.devices()


def test_a_device_that_answers_no_questions_hides_no_other(listing):
    class Mute(Card):
        @property
        def global_mem_size(self):
            raise cl.LogicError("invalid value")

    assert listing([platform_of(Mute(bus=999)), *cl.get_platforms()]) == hetmm.devices()


def test_the_loader_gets_a_list_of_drivers_whole_after_another_cut_it_short():
    Script(
        """
        import ctypes, os, pyopencl
        getenv, seen = ctypes.CDLL(None).getenv, []
        getenv.restype = ctypes.c_char_p
        pyopencl.get_platforms = lambda: seen.append(getenv(b"OCL_ICD_FILENAMES")) or []
        os.putenv("OCL_ICD_FILENAMES", "first.so")
        hetmm.devices()
        assert seen == [b"first.so:second.so"], seen
        """,
        OCL_ICD_FILENAMES="first.so:second.so",
    ).assert_succeeds()


def test_with_no_platform_blas_answers_and_errors_say_why():
    Script(
        """
        assert hetmm.devices() == []
        assert not launches(hetmm.Scheduler(k0=0))
        try:
            launches(hetmm.Scheduler(use_cpu=False))
        except hetmm.DeviceError as error:
            assert "OCL_ICD_VENDORS=/missing" in str(error)
        else:
            raise AssertionError("it ran with no device")
        """,
        OCL_ICD_VENDORS="/missing",
        OCL_ICD_FILENAMES=None,
    ).assert_succeeds()


@pytest.mark.parametrize("loader_found", [True, False])
def test_a_context_is_made_by_the_loader_itself_or_else_by_pyopencl(monkeypatch, loader_found):
    handle = cl.get_platforms()[0].get_devices()[0]
    assert discovery._without_the_gil("clCreateContext") or sys.platform == "win32"
    if not loader_found:
        monkeypatch.setattr(discovery, "_without_the_gil", lambda _: None)
    context = discovery._new_context(handle)
    assert (context.devices, context.reference_count) == ([handle], 1)
