"""A real IPython kernel of this interpreter, driven as a notebook drives it."""

import ast
import json
import os
import queue
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec

TIMEOUT = 480
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_OUTPUTS = ("stream", "display_data", "update_display_data", "execute_result", "error")


@dataclass
class Cell:
    """What one cell did.

    `outputs` are the contents of its output messages, each with an `output_type`. `messages`
    are all its broadcast messages, those of widgets included.
    """

    status: str | None = None
    outputs: list = field(default_factory=list)
    messages: list = field(default_factory=list)

    @property
    def ok(self):
        return self.status == "ok"

    @property
    def text(self):
        """Everything a reader sees, as plain text: streams, displays and tracebacks."""
        return _COLOURS.sub("", "".join(map(_plain, self.outputs)))

    @property
    def error(self):
        """ "Name: message" of the exception, or None."""
        errors = [output for output in self.outputs if output["output_type"] == "error"]
        return f"{errors[-1]['ename']}: {errors[-1]['evalue']}" if errors else None

    def __repr__(self):
        return f"<Cell {self.status}>\n{self.text}"


def _plain(output):
    if output["output_type"] == "stream":
        return output["text"]
    if output["output_type"] == "error":
        return "\n".join(output["traceback"]) + "\n"
    return output["data"].get("text/plain", "") + "\n"


class _Manager(KernelManager):
    @property
    def kernel_spec(self):
        argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        return KernelSpec(argv=argv, language="python")


class Kernel:
    """`with Kernel() as kernel: kernel.run("1 + 1")`. A value of None in `env` unsets a name."""

    def __init__(self, env=None, cwd=None):
        self._env = env or {}
        self._cwd = cwd

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="kernel-")
        folder = Path(self._folder.name)
        env = {**os.environ, "IPYTHONDIR": str(folder), **self._env}
        env.pop("PYTEST_CURRENT_TEST", None)  # ipykernel changes how it captures output for it.
        # Unix sockets, because kernels that start side by side can pick the same port.
        self._manager = _Manager(
            transport="ipc", ip=str(folder / "socket"), connection_file=str(folder / "kernel.json")
        )
        self._manager.start_kernel(
            env={name: str(value) for name, value in env.items() if value is not None},
            cwd=str(self._cwd or folder),
            stdout=subprocess.DEVNULL,
        )
        self._client = self._manager.client()
        try:
            self._client.start_channels()
            self._client.wait_for_ready(timeout=TIMEOUT)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._client.stop_channels()
        self.kill()
        self._folder.cleanup()

    @property
    def pid(self):
        return self._manager.provisioner.pid

    def run(self, code, timeout=TIMEOUT):
        self.start(code)
        return self.wait(timeout)

    def check(self, code, timeout=TIMEOUT):
        """Run a cell that must succeed."""
        cell = self.run(code, timeout)
        assert cell.ok, cell.text
        return cell

    def value(self, expression):
        """The value of an expression, by way of JSON."""
        cell = self.check(f"__import__('json').dumps(({expression}), default=lambda v: v.tolist())")
        (result,) = [out for out in cell.outputs if out["output_type"] == "execute_result"]
        return json.loads(ast.literal_eval(result["data"]["text/plain"]))

    def start(self, code):
        self._request = self._client.execute(code, allow_stdin=False, stop_on_error=False)
        self._cell = Cell()
        self._idle = False

    def wait_for(self, text, timeout=TIMEOUT):
        """Wait until the running cell has shown `text`."""
        deadline = time.monotonic() + timeout
        while text not in self._cell.text:
            assert not self._idle, f"The cell ended without {text!r}:\n{self._cell.text}"
            self._read_broadcast(deadline)

    def wait(self, timeout=TIMEOUT):
        deadline = time.monotonic() + timeout
        while not self._idle:
            self._read_broadcast(deadline)
        self._cell.status = self._next(self._client.get_shell_msg, deadline)["content"]["status"]
        return self._cell

    def interrupt(self):
        self._manager.interrupt_kernel()

    def kill(self):
        """End the kernel at once, as a lost machine does."""
        if self._manager.has_kernel:
            self._manager.shutdown_kernel(now=True)

    def _read_broadcast(self, deadline):
        message = self._next(self._client.get_iopub_msg, deadline)
        self._cell.messages.append(message)
        if message["msg_type"] in _OUTPUTS:
            self._cell.outputs.append({"output_type": message["msg_type"], **message["content"]})
        self._idle = message["content"].get("execution_state") == "idle"

    def _next(self, receive, deadline):
        while time.monotonic() < deadline:
            try:
                message = receive(timeout=1)
            except queue.Empty:
                assert self._manager.is_alive(), f"The kernel died:\n{self._cell.text}"
                continue
            if message["parent_header"].get("msg_id") == self._request:
                return message
        raise TimeoutError(f"The cell is still running:\n{self._cell.text}")
