"""Flower's own programs, as children that listen on loopback and reach nothing else."""

from __future__ import annotations

import json
import os
import signal
import socket
import subprocess
import sysconfig
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

HOST = "127.0.0.1"
_SECONDS_TO_START = 120


class Failure(Exception):
    pass


class Cluster:
    """Each child has a name, a process group, and a log of that name in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, node_configs: list[Mapping[str, object]]) -> None:
        port, *node_ports = _free_ports(1 + len(node_configs))
        link = f"{HOST}:{port}"
        (home := self._folder / "run").mkdir()
        (home / "config.toml").write_text(
            f'[superlink]\ndefault = "here"\n\n[superlink.here]\naddress = "{link}"\ninsecure = true\n'
        )
        self._spawn(
            "superlink",
            f"flower-superlink --insecure --host {HOST} --port {port} --isolation process "
            "--disable-runtime-dependency-installation",
        )
        self._wait_for(port)
        # The SuperLink would start this itself, but in a process group that could not be stopped from here.
        self._spawn("server", f"flower-superexec --insecure --runtime-api-address {link}")
        for number, (own, config) in enumerate(zip(node_ports, node_configs, strict=True)):
            command = (
                f"flower-supernode --insecure --superlink {link} --host {HOST} --port {own} --node-config"
            )
            self._spawn(f"node{number}", command, _pairs(config))

    def submit(self, app: Path, config: Mapping[str, object]) -> None:
        """Submits the app. The server app's output goes to the log `run`."""
        self._spawn("run", "flwr run --stream --run-config", _pairs(config), str(app))

    def is_running(self) -> bool:
        """Tells whether the run goes on. Any other child's end is a failure."""
        for name, child in self._children.items():
            if name != "run" and child.poll() is not None:
                raise Failure(f"{name} ended with status {child.returncode}")
        return "run" not in self._children or self._children["run"].poll() is None

    def log(self, name: str) -> str:
        return (self._folder / f"{name}.log").read_text(errors="replace")

    def kill(self, name: str) -> None:
        child = self._children[name]
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
        del self._children[name]

    def close(self) -> None:
        """Kills the children. All their state is scratch, so none is asked to stop gently."""
        with ExitStack() as stack:  # Goes on through a second Ctrl-C.
            for name in self._children:
                stack.callback(self.kill, name)

    def _spawn(self, name: str, command: str, *arguments: str) -> None:
        environment = os.environ | {
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]),
            "FLWR_HOME": str(self._folder / name),
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.5",
            "NO_PROXY": HOST,
            "no_proxy": HOST,
            "PYTHONUNBUFFERED": "1",
        }
        with (self._folder / f"{name}.log").open("wb") as log:
            self._children[name] = subprocess.Popen(
                [*command.split(), *arguments],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _wait_for(self, port: int) -> None:
        deadline = time.monotonic() + _SECONDS_TO_START
        while self.is_running() and time.monotonic() < deadline:
            with suppress(OSError), socket.create_connection((HOST, port), timeout=1):
                return
            time.sleep(0.05)
        raise Failure(f"the SuperLink did not listen within {_SECONDS_TO_START} s")


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def _pairs(config: Mapping[str, object]) -> str:
    return " ".join(
        f"{key}={json.dumps(value, default=str, ensure_ascii=False)}" for key, value in config.items()
    )
