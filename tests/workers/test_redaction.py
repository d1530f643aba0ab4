import io

from hypothesis import given
from hypothesis import strategies as st

from everstep.workers.agent.logs import Redactor

SECRET = "hf_0123456789"


@given(before=st.integers(4070, 4110), between=st.integers(4060, 4110), end=st.sampled_from(["", "\n"]))
def test_no_part_of_a_secret_shows_wherever_a_long_line_is_cut(before, between, end):
    printed = f"{'x' * before}{SECRET}{'x' * between}{SECRET}{end}"
    lines = list(Redactor([SECRET]).lines(io.BytesIO(printed.encode())))
    assert "".join(lines) == f"{'x' * before}[secret]{'x' * between}[secret]"


def test_secret_of_several_lines_is_hidden_line_by_line_and_as_python_quotes_it():
    redactor = Redactor(["{\n first line\n second line\n}"])
    assert list(redactor.lines(io.BytesIO(b"{\n first line\nother\n"))) == ["{", " [secret]", "other"]
    assert redactor.text(repr("{\n first line\n second line\n}")) == "'[secret]'"
