"""The kernels that tests and nbval start talk over Unix sockets.

Over TCP, Jupyter picks free ports before the kernel binds them, and another test's ranks may take one in between.
"""

import tempfile
import uuid

import pytest
from jupyter_client import KernelManager


def pytest_configure(config):
    folder = tempfile.TemporaryDirectory()
    config.add_cleanup(folder.cleanup)
    init = KernelManager.__init__

    def over_unix_sockets(manager, **options):
        init(manager, transport="ipc", ip=f"{folder.name}/{uuid.uuid4().hex[:8]}", **options)

    patch = pytest.MonkeyPatch()
    patch.setattr(KernelManager, "__init__", over_unix_sockets)
    config.add_cleanup(patch.undo)
