import re

from everstep.workers.agent.logs import BURST_BYTES, BYTES_A_SECOND, LogLimit, size_bytes
from everstep.workers.contract.reports import LogLine


class Rank:
    def __init__(self, rank=0, ranks=1):
        self.now, self.sent, self.rank = 0.0, [], rank
        self.limit = LogLimit(rank, ranks, self.sent.append, lambda: self.now)

    def prints(self, count, seconds):
        for number in range(count):
            self.now += seconds / count
            self.limit.add(LogLine(self.now, self.rank, f"line {number}"))
        return self

    def texts(self):
        return [line.text for line in self.sent]

    def left_out(self):
        notices = filter(None, (re.match(r"\[everstep\] ([\d,]+) lines were left out", text) for text in self.texts()))
        return sum(int(notice[1].replace(",", "")) for notice in notices)


def test_flood_is_bounded_and_each_line_is_either_kept_in_order_or_counted():
    rank = Rank().prints(200_000, seconds=10)
    rank.limit.catch_up(is_last=True)
    kept = [int(text.split()[1]) for text in rank.texts() if text.startswith("line")]
    assert sum(map(size_bytes, rank.sent)) < BURST_BYTES + 11 * BYTES_A_SECOND
    assert (kept[:5000], kept[-20:]) == (list(range(5000)), list(range(199_980, 200_000)))
    assert kept == sorted(kept)
    assert len(kept) + rank.left_out() == 200_000
    assert len(rank.sent) - len(kept) <= 6, "a notice every two seconds at most"


def test_steady_output_is_never_cut():
    assert Rank().prints(20_000, seconds=100).texts() == [f"line {number}" for number in range(20_000)]


def test_last_lines_of_a_flood_appear_though_the_rank_then_falls_silent():
    rank = Rank().prints(20_000, seconds=0)
    rank.limit.catch_up()
    assert not rank.left_out()
    rank.now += 3
    rank.limit.catch_up()
    assert rank.texts()[-21].endswith("rank 0 printed more than its limit of 20,000 bytes a second.")
    assert rank.texts()[-1] == "line 19999"


def test_other_ranks_share_one_allowance():
    sent = [line for number in range(1, 11) for line in Rank(number, 11).prints(5000, seconds=0).sent]
    assert 0.99 * BURST_BYTES < sum(map(size_bytes, sent)) < 1.01 * BURST_BYTES
