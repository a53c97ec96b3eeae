"""Starting JupyterLab, and working its page."""

import base64
import contextlib
import json
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import nbformat
from helpers import eventually

HERE = Path(__file__).parent
PATIENCE = 30  # seconds; speed is the benchmark's business
READ_IMAGE = """async image => {
    await image.decode();
    const reader = new FileReader();
    reader.readAsDataURL(await (await fetch(image.src)).blob());
    return new Promise(done => reader.onload = () => done(reader.result.split(",")[1]));
}"""
OFFLINE = {
    "expose_app_in_browser": True,
    "news_url": None,
    "check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
    "extension_manager": "readonly",
}
# Keep every cell in the page, however far out of sight, and let no pop-up cover one.
SETTINGS = {
    "notebook-extension/tracker": {"windowingMode": "none"},
    "apputils-extension/notification": {"fetchNews": "false"},
}


def write_notebook(path, *sources):
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), path)


class Server(NamedTuple):
    port: int
    token: str

    def address(self, path=""):
        return f"http://127.0.0.1:{self.port}/{path}?token={self.token}"


@contextlib.contextmanager
def serving(home, *command):
    """`python -m command`: a JupyterLab that shares no settings with the user's, and asks the internet for nothing."""
    config = home / "JUPYTER_CONFIG_DIR"
    for plugin, setting in SETTINGS.items():
        path = config / f"lab/user-settings/@jupyterlab/{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(setting))
    (config / "jupyter_lab_config.json").write_text(json.dumps({"LabApp": OFFLINE}))
    token = secrets.token_hex()
    folders = "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"
    env = os.environ | {name: str(home / name) for name in folders} | {"JUPYTER_TOKEN": token}
    env["PYTHONPATH"] = os.pathsep.join(map(str, [HERE, HERE.parent, HERE.parents[1]]))
    with open(home / "log", "w") as log:
        server = subprocess.Popen([sys.executable, "-m", *command], cwd=home, env=env, stdout=log, stderr=log)
    try:
        info = home / f"JUPYTER_RUNTIME_DIR/jpserver-{server.pid}.json"
        started = eventually(lambda: info.exists() and info.read_text().endswith("}"), 2 * PATIENCE)
        assert started, (home / "log").read_text()
        yield Server(json.loads(info.read_text())["port"], token)
    finally:
        server.terminate()  # it shuts its kernel down
        server.wait(PATIENCE)


def open_page(chromium, address):
    """A page whose notebook is ready, and a list that collects the errors in its console."""
    page, errors = chromium.new_page(viewport={"width": 1280, "height": 800}), []
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(str(error)))

    def refuse(route):
        errors.append(f"the page asked for {route.request.url}")
        route.abort()

    page.route(lambda url: urlsplit(url).hostname not in ("127.0.0.1", None), refuse)
    page.set_default_timeout(4 * PATIENCE * 1000)
    page.goto(address)
    wait_for_kernel(page)
    return page, errors


def wait_for_kernel(page):
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
    )


def execute(page, command, **arguments):
    page.evaluate(
        "async call => { await jupyterapp.restored; await jupyterapp.commands.execute(...call) }",
        [command, arguments],
    )


def shows(output, png):
    """Wait for the one image in sight to be `png`."""
    from playwright.sync_api import Error

    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        try:
            if base64.b64decode(output.locator("img:visible").evaluate(READ_IMAGE)) == png:
                return True
        except Error:  # replaced while we read it
            pass
        output.page.wait_for_timeout(30)
    return False
