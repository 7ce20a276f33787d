"""A real JupyterLab on loopback, whose kernels run this interpreter."""

import json
import os
import secrets
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import nbformat
import psutil
from support.browser import PATIENCE_MS

_OPTIONS = [
    "--no-browser",
    "--allow-root",
    "--ServerApp.ip=127.0.0.1",
    "--ServerApp.port=0",
    "--LabApp.expose_app_in_browser=True",
    # These three would call out to the internet.
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
]
_SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false"},
    "@jupyterlab/notebook-extension/tracker": {"windowingMode": "none"},
}
_PANEL = "jupyterapp.shell.currentWidget"
_TRACEBACKS = f"""{_PANEL}.content.widgets
    .flatMap(cell => cell.model.outputs?.toJSON() ?? []).flatMap(out => out.traceback ?? [])"""


@contextmanager
def jupyter_lab(folder, env=None):
    """Serve `folder`, with every Jupyter setting kept inside it."""
    home = Path(folder) / ".jupyter"
    _configure(home)
    token = secrets.token_hex()
    support = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {
        **os.environ,
        **dict.fromkeys(["JUPYTER_CONFIG_DIR", "JUPYTER_PATH", "JUPYTER_DATA_DIR"], str(home)),
        **dict.fromkeys(["JUPYTER_RUNTIME_DIR", "IPYTHONDIR"], str(home)),
        "JUPYTER_TOKEN": token,
        "PYTHONPATH": os.pathsep.join(support),
        **(env or {}),
    }
    env.pop("PYTEST_CURRENT_TEST", None)
    log = home / "server.log"
    with log.open("w") as output:
        command = [sys.executable, "-m", "jupyterlab", *_OPTIONS]
        server = subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output)
    try:
        yield Lab(Path(folder), _address(home, server, log), token)
    finally:
        kernels = psutil.Process(server.pid).children(True) if server.poll() is None else []
        server.send_signal(signal.SIGKILL)
        server.wait()
        for kernel in kernels:
            with suppress(psutil.NoSuchProcess):
                kernel.kill()


def _configure(home):
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec = {"argv": argv, "display_name": "Python", "language": "python"}
    files = {f"lab/user-settings/{name}.jupyterlab-settings": v for name, v in _SETTINGS.items()}
    for name, content in {"kernels/tested/kernel.json": spec, **files}.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(json.dumps(content))


def _address(home, server, log):
    deadline = time.monotonic() + PATIENCE_MS / 1000
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError, ValueError):
            port = json.loads((home / f"jpserver-{server.pid}.json").read_text())["port"]
            return f"http://127.0.0.1:{port}"
        time.sleep(0.1)
    raise RuntimeError(f"JupyterLab did not start:\n{log.read_text()}")


class Lab:
    def __init__(self, folder, address, token):
        self.folder, self._address, self._token = folder, address, token

    def new_notebook(self, page, name):
        kernel = {"name": "tested", "display_name": "Python"}
        notebook = nbformat.v4.new_notebook(metadata={"kernelspec": kernel})
        nbformat.write(notebook, self.folder / f"{name}.ipynb")
        return self.open(page, name)

    def open(self, page, name, workspace=None):
        place = f"lab/workspaces/{workspace or name}/tree/{name}.ipynb"
        page.goto(f"{self._address}/{place}?token={self._token}")
        page.wait_for_function(f"window.jupyterapp && {_PANEL}?.sessionContext?.isReady")
        notebook = Notebook(page, self.folder / f"{name}.ipynb")
        notebook.wait()
        return notebook


class Notebook:
    def __init__(self, page, path):
        self.page, self.path = page, path

    def command(self, name, **arguments):
        self.page.evaluate(
            "async ([name, args]) => void await jupyterapp.commands.execute(name, args)",
            [name, arguments],
        )

    def start(self, code):
        """Add a cell and start it. Returns the cell on the page."""
        index = self.page.evaluate(
            f"""source => {{
                const notebook = {_PANEL}.content, index = notebook.widgets.length;
                notebook.model.sharedModel.addCell({{cell_type: "code", source}});
                notebook.activeCellIndex = index;
                window.cellDone = false;
                jupyterapp.commands.execute("notebook:run-cell").finally(() => cellDone = true);
                return index;
            }}""",
            code,
        )
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index)

    def wait(self):
        """Until the cell has ended. It is a failure if any cell has raised."""
        idle = f"{_PANEL}.sessionContext.kernelDisplayStatus == 'idle'"
        self.page.wait_for_function(f"window.cellDone !== false && {idle}", polling=50)
        self._check()

    def wait_for_text(self, text):
        """Until the page has this text, or a cell has raised."""
        self.page.wait_for_function(
            f"text => document.body.textContent.includes(text) || {_TRACEBACKS}.length",
            arg=text,
            polling=100,
        )
        self._check()

    def _check(self):
        if lines := self.page.evaluate(_TRACEBACKS):
            raise AssertionError("\n".join(lines))

    def run(self, code):
        cell = self.start(code)
        self.wait()
        return cell

    def value(self, expression):
        """An expression's value in the kernel, by way of JSON, without adding a cell."""
        reply = self.page.evaluate(
            f"""async value => (await {_PANEL}.sessionContext.session.kernel.requestExecute(
                {{code: "", silent: true, user_expressions: {{value}}}}).done).content""",
            f"__import__('json').dumps({expression}).encode().hex()",
        )["user_expressions"]["value"]
        assert reply["status"] == "ok", reply
        return json.loads(bytes.fromhex(reply["data"]["text/plain"].strip("'")))

    def wait_for_value(self, expression, expected):
        deadline = time.monotonic() + PATIENCE_MS / 1000
        while (value := self.value(expression)) != expected and time.monotonic() < deadline:
            self.page.wait_for_timeout(100)
        assert value == expected, f"{expression} is {value}, not {expected}"

    def restart(self):
        self.page.evaluate(f"async () => void await {_PANEL}.sessionContext.restartKernel()")

    def save(self):
        self.page.evaluate(f"async () => void await {_PANEL}.context.save()")
        return nbformat.read(self.path, as_version=4)
