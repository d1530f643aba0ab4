from everstep.service.health.limits import Absences, find_silent


def test_node_that_comes_and_goes_stays_away_longer_each_time_until_it_has_been_calm():
    absences, now, waits = Absences(), 0, []
    for _ in range(11):
        absences.note("a", now)
        waits.append(next(wait for wait in range(1000) if absences.may_return("a", now + wait)))
        now += waits[-1]
    assert waits == [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]
    assert (absences.may_return("b", 0), absences.recent(now), absences.recent(now + 600)) == (True, {"a"}, set())
    absences.note("a", now + 600)
    assert absences.may_return("a", now + 601)


def test_controller_suspects_itself_when_most_agents_fall_silent_at_once():
    assert find_silent({"a": 9, "b": 1, "c": 0}, ()) == ["a"]
    assert find_silent({"a": 9, "b": 9, "c": 1, "d": 0}, ()) == ["a", "b"]
    assert find_silent({"a": 9}, ()) == ["a"]
    assert find_silent({"a": 9, "b": 7, "c": 0}, ()) == []
    assert find_silent({"a": 61, "b": 61, "c": 0}, ()) == ["a", "b"]


def test_agent_that_is_starting_gets_longer_and_is_no_witness():
    assert find_silent({"a": 9, "b": 100, "c": 121, "d": 0}, {"b", "c"}) == ["a", "c"]
