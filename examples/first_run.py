"""`make run`: trains first-run.yaml on two local Ray nodes, kills a trainer on the way, and samples the model."""

import argparse
import contextlib
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from everstep.api.client import Client, UnreachableError

SPEC = Path(__file__).with_name("first-run.yaml")
KILL_AFTER_STEP = 130
PROMPT = "    def __init__(self, "


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=unused_output())
    output = parser.parse_args().output.absolute()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    token = secrets.token_hex(16)
    command = [sys.executable, "-m", "everstep.api.cli.main", "run", str(SPEC), "--set", f"output={output}"]
    command += ["--nodes", "2", "--devices-per-node", "1", "--port", str(port)]
    # On CPUs, so that it runs the same on a machine with one GPU, or none.
    job = subprocess.Popen(command, env=os.environ | {"EVERSTEP_TOKEN": token, "CUDA_VISIBLE_DEVICES": ""})
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the job, which saves its step
    kill_a_trainer(Client(f"http://127.0.0.1:{port}", token), job)
    if job.wait() == 0:
        print_sample(output / "model")
    return job.returncode


def unused_output() -> Path:
    candidates = (Path("runs", "first-run" + (f"-{number}" if number > 1 else "")) for number in range(1, 10_000))
    return next(path for path in candidates if not path.exists())


def kill_a_trainer(client: Client, job: "subprocess.Popen[bytes]") -> None:
    while job.poll() is None:
        time.sleep(0.5)
        with contextlib.suppress(UnreachableError):  # not up yet
            (status,) = client.jobs()
            if status["step"] >= KILL_AFTER_STEP and (workers := list(client.feed(status["id"], "workers").read())):
                victim, over_the_bar = workers[-1], "\r\033[K" if sys.stdout.isatty() else ""
                print(f"{over_the_bar}>>> kill -9 {victim['pid']}, the trainer of rank {victim['rank']}", flush=True)
                os.kill(victim["pid"], signal.SIGKILL)
                return


def print_sample(folder: Path) -> None:
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokens = model.generate(**tokenizer(PROMPT, return_tensors="pt"), max_length=128, do_sample=True, temperature=0.6)
    print(f"\nA sample from {folder}, loaded with transformers:\n\n{tokenizer.decode(tokens[0])}\n")


if __name__ == "__main__":
    sys.exit(main())
