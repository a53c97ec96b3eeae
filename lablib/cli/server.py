"""JupyterLab, holding its port from the moment that it has chosen one. `lablib lab` runs this file as a script.

Jupyter finds a free port, lets go of it, and binds it only after it has opened the browser. It exits if another
program has taken the port meanwhile, as happens when a class starts on one machine.
"""

import errno

from jupyter_server.serverapp import ServerApp
from jupyterlab.labapp import LabApp
from tornado.netutil import bind_sockets


class Server(ServerApp):
    """Jupyter has no public way to take a socket that is already bound, so this replaces two private methods."""

    def _find_http_port(self) -> None:
        while True:
            super()._find_http_port()  # it exits if no port is free
            try:
                self._held = bind_sockets(self.port, self.ip)
                return
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise

    def _bind_http_server_tcp(self) -> bool:
        self.http_server.add_sockets(self._held)
        return True


if __name__ == "__main__":
    LabApp.serverapp_class = Server
    LabApp.launch_instance()
