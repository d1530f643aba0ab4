"""The servers and the browser that tests start. `make tools` installs them."""

import glob
import os
import shutil

from tests.support.specs import ROOT


def program(name):
    folders = [str(ROOT / ".tools/bin"), os.environ["PATH"], "/usr/sbin", *glob.glob("/usr/lib/postgresql/*/bin")]
    found = shutil.which(name, path=os.pathsep.join(folders))
    assert found, f"{name} is not installed. `make tools` installs it."
    return found
