"""Fetches a job's model from the service."""

from collections.abc import Mapping
from pathlib import Path

from everstep.api.transport import OnProgress, Transport, UnreachableError, segment
from everstep.workers.contract.errors import EverstepError, InputError
from everstep.workers.storage.local_path import LocalPath


def download_model(
    service: Transport, route: str, destination: Path, choice: Mapping[str, object], on_progress: OnProgress | None
) -> int:
    """The folder appears only once it is whole."""
    params = {name: value for name, value in choice.items() if value is not None}
    model = service.request("GET", route, params=params)
    if "average" not in params:  # so that all files are of one step
        params["step"] = model["step"]
    done_bytes, total_bytes = 0, sum(model["files"].values())
    target = LocalPath(destination.expanduser().resolve())
    try:
        if target.names():
            raise InputError(f"DEST {target} is not empty. Give a new or empty folder.")
        with target.replacing_folder() as folder:
            for name in model["files"]:
                if {"", ".", ".."} & set(name.split("/")):
                    raise EverstepError(f"the service named a file {name!r}, which would lie outside {target}.")
                (folder / name).parent.make_folder(parents=True)
                fetching = service.streaming("GET", f"{route}/{segment(name)}", params=params)
                with fetching as response, (folder / name).writing() as file:
                    for chunk in response.iter_bytes():
                        file.write(chunk)
                        done_bytes += len(chunk)
                        if on_progress:
                            on_progress("Downloading", done_bytes, total_bytes)
            if done_bytes != total_bytes:
                raise UnreachableError(f"{done_bytes:,} of {total_bytes:,} bytes came")
    except UnreachableError as error:
        raise EverstepError(
            f"the download of step {model['step']} broke off, and nothing was kept. Its checkpoint may be damaged or "
            f"have been pruned meanwhile, as the service's log would say. The cause here: {error}"
        ) from None
    except OSError as error:
        raise InputError(f"DEST {target} cannot be written: {error.strerror}. Choose another.") from None
    return int(model["step"])
