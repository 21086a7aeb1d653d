import random
from dataclasses import replace
from math import inf

import pytest

from fpm.policy.rollout import TURN_SECONDS, Rollout, SlotState, plan_rollout

NOW = 100.0


def slot(number, **changes):
    return replace(SlotState(number, is_served=True, is_starting=False), **changes)


def plan(*slots, draining=(), max_draining=4):
    return plan_rollout(slots, draining, max_draining, NOW)


def test_a_pool_at_rest_needs_nothing_and_no_timer():
    assert plan(slot(0), slot(1), draining=[NOW]) == Rollout((), None, False, inf)


def test_empty_slots_are_all_filled_at_once_whatever_is_draining():
    empty = [slot(0, is_served=False), slot(1, is_served=False, is_starting=True)]
    assert plan(*empty, slot(2, is_served=False), draining=[NOW] * 4).fill == (0, 2)


def test_the_slot_that_has_been_due_longest_goes_first():
    assert plan(slot(0, due_since=9), slot(1, due_since=0), slot(2, due_since=0)).replace == 1


def test_one_slot_is_replaced_at_a_time():
    assert plan(slot(0, due_since=1, is_starting=True), slot(1, due_since=2)).replace is None
    assert plan(slot(0, is_served=False, is_starting=True), slot(1, due_since=2)).replace == 1


def test_the_next_turn_waits_a_moment_for_the_last_worker_to_go():
    waiting = plan(slot(0, due_since=1), draining=[50, NOW - 0.25])
    assert (waiting.replace, waiting.recheck_at) == (None, NOW - 0.25 + TURN_SECONDS)
    assert plan(slot(0, due_since=1), draining=[NOW - TURN_SECONDS]).replace == 0


@pytest.mark.parametrize("is_urgent", [False, True])
def test_at_the_cap_only_an_urgent_slot_hurries_a_drain(is_urgent):
    rollout = plan(slot(0, due_since=1, is_urgent=is_urgent), draining=[1, 2], max_draining=2)
    assert (rollout.replace, rollout.hurry_oldest_drain) == (None, is_urgent)


def test_a_slot_that_backs_off_holds_up_no_other():
    backing_off = [slot(0, due_since=1, retry_at=105), slot(1, is_served=False, retry_at=103)]
    assert plan(*backing_off, slot(2, due_since=2)) == Rollout((), 2, False, 103)


@pytest.mark.parametrize("seed", range(40))
def test_every_slot_has_its_turn_within_the_limits(seed):
    """The plan is asked only when something has ended, or at the time that it named."""
    chance = random.Random(seed)
    size, max_draining = chance.randint(1, 8), chance.randint(1, 4)
    longest_drain = chance.choice([0.9 * TURN_SECONDS, 20])
    slots = {n: slot(n, due_since=chance.random(), is_urgent=n % 2 == 0) for n in range(size)}
    starts, drains, now = {}, {}, 1.0  # slot -> when it ends; when it began -> when it ends

    while any(each.due_since is not None or not each.is_served for each in slots.values()):
        rollout = plan_rollout(list(slots.values()), list(drains), max_draining, now)
        for number in {*rollout.fill, rollout.replace} - {None}:
            assert number not in starts
            assert slots[number].retry_at <= now
            starts[number] = now + chance.uniform(0.01, 3)
            slots[number] = replace(slots[number], is_starting=True)
        assert len(drains) <= max_draining
        if longest_drain < TURN_SECONDS:
            served = sum(each.is_served for each in slots.values())
            assert served + len(starts) + len(drains) <= size + 1

        assert rollout.recheck_at > now
        now = min(rollout.recheck_at, *starts.values(), *drains.values(), inf)
        assert now < inf, "a slot is left waiting"
        drains = {since: end for since, end in drains.items() if end > now}
        for number in [number for number, end in starts.items() if end <= now]:
            del starts[number]
            if chance.random() < 0.3:
                slots[number] = replace(slots[number], is_starting=False, retry_at=now + 0.5)
                continue
            if slots[number].is_served:
                drains[now] = now + chance.uniform(0.01, longest_drain)
            slots[number] = slot(number)
        if chance.random() < 0.1:  # a crash
            number = chance.randrange(size)
            slots[number] = replace(slots[number], is_served=False, due_since=None)
