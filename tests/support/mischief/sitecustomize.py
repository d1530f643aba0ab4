"""Makes trainers misbehave on request. A job gets it through `env: {PYTHONPATH: ...}`; Everstep gets no hint.

At its next step, SIGUSR2 makes a trainer spin in Python, and SIGWINCH flip a bit of a weight.
MISCHIEF=KIND:STEP:RANK does KIND each time that rank comes to that step: raise, nan, flip, or oom (only while its
micro-batch has more than one row).
"""

import os
import signal
import sys

if "everstep.workers.processes.fork_server" in sys.orig_argv:
    from everstep.workers.trainer.engine import Engine

    forward_backward, asked = Engine.forward_backward, set()
    kind, step, rank = os.environ.get("MISCHIEF", "none:0:0").split(":")

    def spin_for_ever():
        while True:
            pass

    def flip_a_bit(engine):
        engine.weights()[1].numpy().view("uint32")[0] ^= 1

    def mischievous(engine, rows):
        mesh = engine._mesh
        if signal.SIGUSR2 in asked:
            spin_for_ever()
        if signal.SIGWINCH in asked:
            flip_a_bit(engine)
        if (mesh.progress.step, mesh.rank) == (int(step), int(rank)):
            if kind == "raise":
                raise KeyError("a bug in the job")
            if kind == "nan":
                forward_backward(engine, rows)
                return engine.gradients()[1].fill_(float("nan")).sum().double()
            if kind == "flip":
                flip_a_bit(engine)
            if kind == "oom" and mesh.layout.micro_batch_size > 1:
                engine.weights()[0].new_empty(1 << 50)
        return forward_backward(engine, rows)

    Engine.forward_backward = mischievous
    for number in (signal.SIGUSR2, signal.SIGWINCH):
        signal.signal(number, lambda received, _: asked.add(received))
