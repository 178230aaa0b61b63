import importlib
import sys
import textwrap
import uuid

import pytest


@pytest.fixture(scope="module")
def modules(tmp_path_factory):
    """A folder for the user's modules, and in it one for installed packages."""
    folder = tmp_path_factory.mktemp("modules")
    (folder / "target").mkdir()
    sys.path.insert(0, str(folder))
    yield folder
    sys.path[:] = [entry for entry in sys.path if not entry.startswith(str(folder))]


@pytest.fixture
def load(modules):
    """Imports a new module with this source. An installed one lies where `pip install --target` would put it."""
    made = []

    def load(source, installed=False):
        made.append(name := f"m{uuid.uuid4().hex}")
        folder = modules / "target" / name if installed else modules
        if installed:
            (folder / f"{name}-1.dist-info").mkdir(parents=True)
            (folder / f"{name}-1.dist-info/RECORD").write_text(f"{name}.py,,\n")
            sys.path.append(str(folder))
        (folder / f"{name}.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield load
    for name in made:
        del sys.modules[name]
