"""Makes trainers misbehave on request. A job gets it through `env: {PYTHONPATH: ...}`; Everstep gets no hint.

SIGUSR2 makes a trainer spin in Python at its next step. MISCHIEF=KIND:STEP:RANK does KIND each time that rank comes to
that step: raise, nan, or oom (only while its micro-batch has more than one row).
"""

import os
import signal
import sys

if "everstep.workers.processes.fork_server" in sys.orig_argv:
    from everstep.workers.trainer.engine import Engine

    forward_backward, asked_to_spin = Engine.forward_backward, []
    kind, step, rank = os.environ.get("MISCHIEF", "none:0:0").split(":")

    def spin_for_ever():
        while True:
            pass

    def mischievous(engine, rows):
        mesh = engine._mesh
        if asked_to_spin:
            spin_for_ever()
        if (mesh.progress.step, mesh.rank) == (int(step), int(rank)):
            if kind == "raise":
                raise KeyError("a bug in the job")
            if kind == "nan":
                engine.weights()[1].fill_(float("nan"))
            if kind == "oom" and mesh.layout.micro_batch_size > 1:
                engine.weights()[0].new_empty(1 << 50)
        return forward_backward(engine, rows)

    Engine.forward_backward = mischievous
    signal.signal(signal.SIGUSR2, lambda *_: asked_to_spin.append(True))
