"""Secure aggregation without Flower: vehicles, a batch and helpers."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from sojourn.errors import InputError, RefusedError
from sojourn.privacy import keys, report
from sojourn.privacy.encoding import Encoding
from sojourn.privacy.report import Batch, Header, open_batch
from sojourn.privacy.vault import FileVault, MemoryVault

CONTEXT = report.digest(b"run 1, round 1, a model")
ENCODING = Encoding(size=40_000, largest_batch=10, value_range=4.0, max_weight=8)
RANDOM = np.random.default_rng(0)


class Town:
    def __init__(self, folder):
        self.authority = keys.Authority(MemoryVault())
        self.helpers = [FileVault.create(folder / f"helper{index}") for index in range(3)]
        for vault in self.helpers:
            keys.pin(vault, self.authority.public_key)
        self.roster = self.authority.sign_roster([keys.helper_key(v) for v in self.helpers], 3)

    def upload(self, values=None, context=CONTEXT, authority=None, entries=None):
        """A new vehicle's header, its masked vector, and the plain one."""
        entries = {} if entries is None else entries
        certificate = (authority or self.authority).certify(keys.vehicle_key(MemoryVault(entries)))
        values = RANDOM.normal(size=ENCODING.size) if values is None else values
        plain = ENCODING.encode(values, 8, RANDOM)
        masked = plain.copy()
        header = report.mask(masked, context, self.roster, entries[keys.VEHICLE_KEY], certificate)
        return header.to_bytes(), masked, plain

    def ask(self, uploads, helper=0, context=CONTEXT, roster=None):
        vault = FileVault(self.helpers[helper].path)  # as after a restart
        headers = [upload[0] for upload in uploads]
        return open_batch(vault, roster or self.roster, context, headers, ENCODING.slots)

    def open(self, uploads):
        batch = Batch(CONTEXT, ENCODING, self.roster)
        for header, masked, _ in uploads:
            batch.add(header, masked)
        return batch.open([self.ask(uploads, helper) for helper in range(3)])


@pytest.fixture
def town(tmp_path):
    return Town(tmp_path)


@pytest.mark.parametrize("uploaded", [3, 5, 8])
def test_the_sum_of_whoever_uploaded_is_bit_exact(town, uploaded):
    uploads = [town.upload() for _ in range(8)][:uploaded]
    plain = ENCODING.decode(np.sum([upload[2] for upload in uploads], axis=0, dtype=np.uint32))
    opened = town.open(uploads)
    assert np.array_equal(opened.mean, plain.mean)
    assert opened.weight == 8 * uploaded


@pytest.mark.parametrize("honest", range(3))
def test_with_one_honest_helper_an_upload_stays_uniform(town, honest, monkeypatch):
    seeds = [bytes([index]) * 32 for index in range(3)]
    vehicle = {keys.VEHICLE_KEY: bytes(32)}
    drawn = iter(seeds)
    monkeypatch.setattr(report.os, "urandom", lambda _: next(drawn))
    _, masked, _ = town.upload(np.zeros(ENCODING.size), entries=vehicle)
    known = np.zeros_like(masked)
    for seed in seeds[:honest] + seeds[honest + 1 :]:
        report.add_mask(known, seed)
    left = (masked - known).view(np.uint8).reshape(-1, 4)
    assert all(stats.chisquare(np.bincount(byte, minlength=256)).pvalue > 1e-4 for byte in left.T)


def test_every_bit_of_a_seed_matters():
    masks = np.zeros((257, 2), np.uint32)
    for mask, seed in zip(masks, [0, *(1 << bit for bit in range(256))], strict=True):
        report.add_mask(mask, seed.to_bytes(32))
    assert len(np.unique(masks, axis=0)) == 257


def test_two_uploads_of_one_vector_share_no_mask(town):
    vehicle, zeros = {}, np.zeros(ENCODING.size)
    first, second = (town.upload(zeros, entries=vehicle)[1] for _ in range(2))
    assert (first == second).mean() < 0.001


def test_a_batch_opens_once_but_may_be_asked_for_again(town):
    uploads = [town.upload() for _ in range(9)]
    answer = town.ask(uploads[:4])
    assert np.array_equal(town.ask(uploads[3::-1]), answer)
    for overlapping in (uploads[:3], uploads[:5], uploads[3:6]):
        with pytest.raises(RefusedError, match="overlaps"):
            town.ask(overlapping)
    assert town.ask(uploads[4:]).any()  # the refusals recorded nothing


def test_a_relabelled_batch_is_refused(town):
    uploads, other = [town.upload() for _ in range(3)], report.digest(b"round 2")
    with pytest.raises(RefusedError, match="another run, round or model"):
        town.ask(uploads, context=other)
    relabelled = [[replace(Header.parse(u[0], 3), context=other).to_bytes()] for u in uploads]
    with pytest.raises(RefusedError, match="signature"):
        town.ask(relabelled, context=other)


def test_a_seed_copied_into_another_vehicles_report_does_not_open(town):
    victim, entries = Header.parse(town.upload()[0], 3), {}
    own = Header.parse(town.upload(entries=entries)[0], 3)
    copied = replace(own, sealed_seeds=victim.sealed_seeds, signature=b"")
    key = report.Ed25519PrivateKey.from_private_bytes(entries[keys.VEHICLE_KEY])
    signed = replace(copied, signature=key.sign(copied.to_bytes()))
    with pytest.raises(RefusedError, match="does not open"):
        town.ask([[signed.to_bytes()], town.upload(), town.upload()])


def test_of_overlapping_batches_in_a_race_one_wins(town):
    uploads = [town.upload() for _ in range(10)]

    def opens(index):
        try:
            return town.ask([*uploads[:2], uploads[index]]).any()
        except RefusedError:
            return False

    with ThreadPoolExecutor(8) as threads:
        assert sum(threads.map(opens, range(2, 10))) == 1


def test_a_helper_fails_closed(town):
    vehicle, stranger = {}, keys.Authority(MemoryVault())
    two = [town.upload(entries=vehicle), town.upload()]
    for third, cause in [
        ([], "too few"),
        ([two[0]], "repeats"),
        ([town.upload(), town.upload(entries=vehicle)], "repeats"),
        ([town.upload(authority=stranger)], "not certified"),
        ([town.upload(context=report.digest(b"another model"))], "another run, round or model"),
    ]:
        with pytest.raises(RefusedError, match=cause):
            town.ask(two + third)
    for roster in (stranger.sign_roster(town.roster.helpers), keys.Roster(town.roster.helpers, 3)):
        with pytest.raises(RefusedError, match="not signed"):
            town.ask([*two, town.upload()], roster=roster)


def node_of(town):
    keys.pin(vault := MemoryVault(), town.authority.public_key)
    return vault


def new_helpers(count):
    return tuple(keys.helper_key(MemoryVault()) for _ in range(count))


def test_a_helper_cannot_be_shown_a_lower_minimum_than_the_vehicles_saw(town):
    lenient, town.roster = town.roster, town.authority.sign_roster(town.roster.helpers, 20)
    with pytest.raises(RefusedError, match="does not open"):
        town.ask([town.upload() for _ in range(3)], roster=lenient)


def test_a_report_whose_seal_names_no_roster_opens_only_under_a_roster_of_format_1(
    town, monkeypatch
):
    with monkeypatch.context() as old_vehicles:
        old_vehicles.setattr(report, "seal_info", lambda context, key, _: b"SJR1" + context + key)
        uploads = [town.upload() for _ in range(3)]
    undated = replace(town.roster, serial=0)
    undated = replace(undated, signature=town.authority._key.sign(undated.signed_part))
    assert town.ask(uploads, roster=undated).any()
    with pytest.raises(RefusedError, match="does not open"):
        town.ask(uploads)


def test_an_old_roster_is_no_good_after_the_minimum_is_raised(town):
    vehicle, uploads = node_of(town), [town.upload() for _ in range(3)]
    keys.accept(vehicle, town.roster)
    for node in (vehicle, town.helpers[0]):
        keys.accept(node, town.authority.sign_roster(town.roster.helpers, 8))
    with pytest.raises(RefusedError, match="older"):
        keys.accept(vehicle, town.roster)
    with pytest.raises(RefusedError, match="older"):
        town.ask(uploads)


@pytest.mark.parametrize("signed", [True, False], ids=["signed", "relayed"])
@pytest.mark.parametrize("by_owner", [True, False], ids=["by its owner", "by its first roster"])
def test_a_nodes_floor_binds_whoever_makes_the_roster(town, signed, by_owner):
    node, make = (
        (node_of(town), town.authority.sign_roster) if signed else (MemoryVault(), keys.Roster)
    )
    helpers = new_helpers(4)
    if by_owner:
        keys.set_floor(node, min_cohort=20, min_helpers=4)
    else:
        keys.accept(node, make(helpers, 20))
    with pytest.raises(RefusedError, match="cohort is 19, and the node asks for at least 20"):
        keys.accept(node, make(helpers, 19))
    with pytest.raises(RefusedError, match="3 helpers, and the node asks for at least 4"):
        keys.accept(node, make(helpers[:3], 20))
    keys.accept(node, make(helpers, 20))
    keys.set_floor(node, min_cohort=3)
    keys.accept(node, make(helpers, 3))


@pytest.mark.parametrize("floor", [{"min_cohort": 2}, {"min_helpers": 1}, {"min_helpers": 17}])
def test_a_floor_out_of_range_is_an_error(floor):
    with pytest.raises(InputError, match="must be"):
        keys.set_floor(MemoryVault(), **floor)


def test_helpers_replaced_one_at_a_time_are_not_trusted_for_that(town):
    (first, second, third, fourth), sign = new_helpers(4), town.authority.sign_roster
    node = FileVault.create(town.helpers[0].path.with_name("vehicle"))
    keys.pin(node, town.authority.public_key)
    keys.accept(node, sign([first, second]))
    keys.accept(node, halfway := sign([third, second]))
    with pytest.raises(RefusedError, match="keeps no helper"):
        keys.accept(node, replaced := sign([third, fourth]))
    with pytest.raises(RefusedError, match="older"):  # a refused roster still voids earlier ones
        keys.accept(node, halfway)
    keys.pin_helpers(node, [fourth])
    keys.accept(node, replaced)


def test_a_helper_needs_no_other_pinned_helper_than_itself(town):
    helper, vehicle = town.helpers[0], node_of(town)
    for node in (helper, vehicle):
        keys.pin_helpers(node, new_helpers(1))
    keys.accept(helper, town.roster)
    with pytest.raises(RefusedError, match="keeps no helper"):
        keys.accept(vehicle, town.roster)


def test_a_node_that_pins_another_authority_starts_afresh(town):
    node, other = node_of(town), keys.Authority(MemoryVault())
    keys.accept(node, town.authority.sign_roster(new_helpers(2), revoked=[bytes(32)]))
    keys.pin(node, other.public_key)
    keys.accept(node, roster := other.sign_roster(new_helpers(2)))
    assert keys.newest_roster(node) == roster
    assert keys.floor_of(node).pinned == [key.hex() for key in roster.helpers]


def test_a_roster_cannot_be_weakened(town):
    signed = town.authority.sign_roster(town.roster.helpers, 5)
    for changes in (
        {"min_cohort": 3},
        {"helpers": signed.helpers[:2]},
        {"serial": 9},
        {"serial": 0},
        {"makers": ("owner",) * 3},
    ):
        with pytest.raises(RefusedError, match="not signed"):
            replace(signed, **changes).check(town.authority.public_key)
    with pytest.raises(RefusedError, match="never below 3"):
        replace(signed, min_cohort=2)
    with pytest.raises(RefusedError, match="distinct helpers"):
        replace(signed, helpers=signed.helpers[:1] * 2)
    assert keys.Roster.from_json(signed.to_json()) == signed


def test_the_server_refuses_any_changed_byte_and_a_replay_alone(town):
    batch = Batch(CONTEXT, ENCODING, town.roster)
    header, masked, _ = town.upload()
    for at in range(len(header)):
        with pytest.raises(RefusedError):
            batch.add(header[:at] + bytes([header[at] ^ 1]) + header[at + 1 :], masked)
    for vector in (masked ^ (np.arange(len(masked)) == 7), masked[1:], masked.view(np.int32)):
        with pytest.raises(RefusedError, match="masked vector"):
            batch.add(header, vector)
    batch.add(header, masked)
    with pytest.raises(RefusedError, match="already reported"):
        batch.add(header, masked)
    assert batch.headers == [header]


def test_a_wrong_mask_is_caught(town):
    batch, uploads = Batch(CONTEXT, ENCODING, town.roster), [town.upload() for _ in range(3)]
    for header, masked, _ in uploads:
        batch.add(header, masked)
    with pytest.raises(RefusedError, match="did not cancel"):
        batch.open([town.ask(uploads, helper) for helper in (0, 1, 1)])


def test_a_full_batch_at_the_limit_of_the_range_sums_exactly(town):
    limit = np.resize([4.0, -4.0, 1e30], ENCODING.size)
    opened = town.open([town.upload(limit) for _ in range(10)])
    assert opened.mean[:3] == pytest.approx([4, -4, 4], abs=1e-12)
    assert opened.clipped == 10 * (ENCODING.size // 3)
    with pytest.raises(RefusedError, match="full"):
        town.open([town.upload() for _ in range(11)])


@pytest.mark.parametrize(
    ("values", "weight", "cause"),
    [
        (np.full(40_000, np.nan), 1, "NaN"),
        (np.zeros(5), 1, "shape"),
        (np.zeros(40_000), 9, "weight"),
        (np.zeros(40_000), 0, "weight"),
    ],
)
def test_what_cannot_be_encoded_is_refused(values, weight, cause):
    with pytest.raises(RefusedError, match=cause):
        ENCODING.encode(values, weight, RANDOM)


def test_rounding_is_unbiased():
    tiny = 0.3 * ENCODING.value_range / ENCODING.bound
    words = ENCODING.encode(np.full(ENCODING.size, tiny), 8, np.random.default_rng(0))
    assert ENCODING.decode(words).mean.mean() / tiny == pytest.approx(1, abs=0.03)


@given(st.integers(2, 16), st.data())
def test_a_header_of_the_right_form_round_trips(helpers, data):
    size = Header.size(helpers) - 4
    raw = b"SJR1" + data.draw(st.binary(min_size=size, max_size=size))
    header = Header.parse(raw, helpers)
    assert (header.to_bytes(), len(header.sealed_seeds)) == (raw, helpers)
    with pytest.raises(RefusedError, match="not certified"):
        header.check(header.context, keys.Roster((b"a" * 32, b"b" * 32), authority=b"c" * 32))


@given(st.binary(max_size=380).map(b"SJR1".__add__) | st.binary() | st.text() | st.none())
def test_anything_else_is_refused_as_malformed(raw):
    with pytest.raises(RefusedError, match="malformed"):
        Header.parse(raw, 2)


def test_a_vault_is_private_never_replaced_and_carries_its_format(tmp_path):
    vault = FileVault.create(tmp_path / "a?b#c")
    assert vault.path.stat().st_mode & 0o777 == 0o600
    assert keys.vehicle_key(vault) == keys.vehicle_key(vault)
    with pytest.raises(FileExistsError):
        FileVault.create(vault.path)
    sqlite3.connect(vault.path).execute("PRAGMA user_version = 99").connection.close()
    with pytest.raises(RefusedError, match="format"):
        keys.vehicle_key(vault)
