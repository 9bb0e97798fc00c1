import threading

from duoscore.protocol.link.callers import Quota, SharedThread, Turns
from duoscore.protocol.link.frames import FrameReader, caller_of, frame, tag_of


def fill(quota, caller):
    taken = 0
    while quota.admits(caller):
        quota.add(caller)
        taken += 1
    return taken


def test_a_lone_caller_takes_all_but_a_small_reserve_and_a_program_of_its_own_takes_all():
    quota = Quota(1024)
    assert 0.95 * 1024 < fill(quota, (1, "a")) < 1024
    assert fill(quota, (1, "b")) and fill(quota, (2, "a"))
    assert fill(Quota(1024), ()) == 1024


def test_a_key_with_many_addresses_leaves_room_for_another_key():
    quota = Quota(1024)
    for address in range(1, 2000):
        fill(quota, (1, address))
    assert fill(quota, (2, 1)) > 10


def test_two_busy_callers_tend_to_equal_shares():
    quota, callers = Quota(1024), [(0, "early"), (0, "late")]
    held = [caller for caller in callers for _ in range(fill(quota, caller))]
    for _ in range(5000):
        quota.add(held.pop(0), -1)
        held += [caller for caller in callers for _ in range(fill(quota, caller))]
    assert abs(held.count(callers[0]) - held.count(callers[1])) < 100


def test_keys_take_turns_and_then_their_addresses():
    turns = Turns()
    for caller in [(1, "a")] * 3 + [(1, "b")] * 2 + [(2, "a")] * 2:
        turns.put(caller, f"{caller[0]}{caller[1]}")
    assert [turns.pop() for _ in range(len(turns))] == ["1a", "2a", "1b", "2a", "1a", "1b", "1a"]


def test_one_callers_large_lines_do_not_hold_up_anothers():
    thread, release, order = SharedThread(), threading.Event(), []
    thread.submit((1,), release.wait)
    for caller in [1] * 256 + [2]:
        thread.submit((caller,), lambda caller=caller: order.append(caller))
    release.set()
    thread.close()
    assert (len(order), order.index(2) <= 1) == (257, True)


def test_a_tag_tells_the_worker_which_levels_two_callers_share():
    def seen(*caller):
        ((tag, _),) = FrameReader().feed(frame(tag_of(7, caller), b""))
        return caller_of(tag)

    first, second, keyless = seen("key", "a"), seen("key", "b"), seen(0, "a")
    assert (first[0] == second[0], first[1] == second[1], keyless[0], keyless[1], seen()) == (1, 0, 0, first[1], ())
