"""Tells a `for` loop that was left on purpose from one that an exception has cut short.

Python closes the loop's generator in both cases, and hides the exception from it. But `break` and `return` drop the
iterator with an instruction that cannot raise, while an exception leaves the frame at the one that did.
"""

import dis
import inspect
from types import FrameType

_DROPS = {dis.opmap[name] for name in ("POP_TOP", "POP_ITER") if name in dis.opmap}


def is_left_on_purpose(generator: FrameType | None) -> bool:
    """Call it with the generator's frame, as that is closed. False wherever it cannot tell."""
    frame = generator and generator.f_back
    while frame and not _drops_a_value(frame) and frame.f_code.co_flags & inspect.CO_GENERATOR:  # such as tqdm's
        frame = frame.f_back
    return frame is not None and _drops_a_value(frame)


def _drops_a_value(frame: FrameType) -> bool:
    return frame.f_code.co_code[frame.f_lasti] in _DROPS
