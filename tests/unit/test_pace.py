from fpm.worker.pace import Pace

FAST, SLOW = 0.00001, 0.02


def verdicts(calls, capacity=1):
    pace = Pace(capacity)
    return [pace.is_slow_after(seconds, served) for served, seconds in enumerate(calls, 1)]


def test_a_pause_of_the_process_does_not_make_a_worker_slow():
    assert not any(verdicts([*[FAST] * 50, *[SLOW] * 5] * 20))
    assert not any(verdicts([*[FAST] * 200, *[SLOW] * 8] * 20, capacity=8))


def test_frequent_slow_calls_do():
    assert all(verdicts([SLOW] * 30)[15:])
    assert all(verdicts([SLOW, FAST] * 50)[50:])


def test_a_long_slow_past_is_soon_forgotten():
    assert not any(verdicts([*[SLOW] * 1000, *[FAST] * 20])[1010:])


def test_fast_calls_pay_for_few_hand_offs():
    pace = Pace(1)
    assert sum(pace.allows_hand_off(served) for served in range(6400)) == 100
