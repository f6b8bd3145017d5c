"""The program that holds one onnxruntime session. It is run by its path, and imports nothing of untranspose.

Requests `(method, arguments)` and replies `(outcome, content)` are pickled over stdin and stdout.
"""

from __future__ import annotations

import ctypes
import json
import os
import pickle
import platform
import queue
import signal
import sys
import threading
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO

import onnxruntime as ort

_FATAL_ONLY = 4
_QNN = "QNNExecutionProvider"
_M_PERTURB = -6  # of mallopt(3)
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


class LibraryError(Exception):
    """A library of custom operators cannot be loaded."""


class Server:
    def __init__(self) -> None:
        self.session: Any = None

    def load(self, path: Path, settings: dict[str, Any]) -> None:
        self.unload()
        options = ort.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = settings["threads"]
        options.add_session_config_entry("session.force_spinning_stop", "1")  # an idle session takes no CPU time
        if folder := settings["data_folder"]:
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, os.fsencode(folder))
        if not (settings["spins"] and settings["optimized"]):
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if not settings["optimized"]:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            # Packing copies every weight, and makes the order of a sum depend on whether an operand is constant.
            options.add_session_config_entry("session.disable_prepacking", "1")
            # Buffers are reused by the names of their dims, which fails where one name stands for two sizes.
            options.enable_mem_reuse = options.enable_mem_pattern = options.enable_cpu_mem_arena = False
        if not settings["rounds_inputs"]:
            options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
        for library in settings["custom_ops"]:
            try:
                options.register_custom_ops_library(os.fspath(library))
            except Exception as error:
                raise LibraryError(f"cannot load {os.fspath(library)!r}: {error}") from None
        if folder_of_profile := settings["profile_folder"]:
            options.enable_profiling, options.profile_file_prefix = True, os.fspath(folder_of_profile / "profile")
        providers = [(settings["provider"], settings["provider_options"])]
        if settings["provider"] == _QNN and find_spec("onnxruntime_qnn"):
            _add_qnn(options, providers.pop()[1])
        # onnxruntime takes no path that is not UTF-8. Older ones ignore the key above, and look for the data of a model
        # that is given as bytes in the working folder.
        source = path.read_bytes() if folder else path.name
        os.chdir(folder or path.parent)
        try:
            self.session = ort.InferenceSession(source, options, providers or None, enable_fallback=False)
        finally:
            os.chdir(path.anchor)  # Windows cannot delete a process's working folder
        if settings["provider"] not in self.session.get_providers():  # onnxruntime only warns, and takes the CPU
            raise RuntimeError(f"{settings['provider']} did not start")

    def compile(self, path: Path, compiled: Path, settings: dict[str, str]) -> None:
        """Have Qualcomm's compiler write the model with one node for each part that it takes."""
        options = ort.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.add_session_config_entry("ep.context_enable", "1")
        options.add_session_config_entry("ep.context_file_path", os.fspath(compiled))
        _add_qnn(options, settings)
        os.chdir(compiled.parent)  # it may write logs where it runs
        ort.InferenceSession(os.fspath(path), options, enable_fallback=False)

    def providers(self) -> list[str]:
        return list(dict.fromkeys([*ort.get_available_providers(), *[_QNN] * bool(find_spec("onnxruntime_qnn"))]))

    def unload(self) -> None:
        self.session = None

    def run(self, feed: dict[str, Any], filler: int) -> list[Any]:
        _fill_new_memory(filler)
        try:
            outputs = self.session.run(None, feed)
        finally:
            _fill_new_memory(0)
        return [[one.as_coo_view().indices(), one.values()] if hasattr(one, "as_coo_view") else one for one in outputs]

    def time(self, feed: dict[str, Any], runs: int) -> list[tuple[float, float]]:
        times = []
        for _ in range(runs):
            wall, cpu = time.perf_counter(), time.process_time()
            self.session.run(None, feed)
            times.append((time.perf_counter() - wall, time.process_time() - cpu))
        return times

    def end_profile(self) -> list[dict[str, Any]]:
        """The events of all runs so far."""
        events = json.loads(Path(self.session.end_profiling()).read_text("utf-8", "replace"), strict=False)
        return [event for event in events if event["cat"] in ("Session", "Node")]

    def answer(self, replies: BinaryIO, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            reply = "done", getattr(self, method)(*arguments)
        except Exception as error:  # onnxruntime's errors share no narrower base
            reply = "bad library" if isinstance(error, LibraryError) else "refused", str(error)
        pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()


def _add_qnn(options: Any, settings: dict[str, str]) -> None:
    """Qualcomm's provider is a plug-in, which onnxruntime knows only once it is registered."""
    import onnxruntime_qnn as qnn

    if all(device.ep_name != _QNN for device in ort.get_ep_devices()):
        ort.register_execution_provider_library(_QNN, qnn.get_library_path())
    devices = [device for device in ort.get_ep_devices() if device.ep_name == _QNN]
    options.add_provider_for_devices(devices, settings | {"backend_path": qnn.get_qnn_htp_path()})


def _fill_new_memory(byte: int) -> None:
    """Have the allocator fill what it hands out, with the complement of `byte`; 0 turns that off."""
    if _GLIBC is not None:
        _GLIBC.mallopt(_M_PERTURB, byte)


def _listen(requests: queue.SimpleQueue[Any]) -> None:
    """Queue each request. When the parent ends, stdin closes and this process exits, even in the midst of a run."""
    try:
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle
    ort.disable_telemetry_events()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not pass for a reply
    server, requests = Server(), queue.SimpleQueue[Any]()
    threading.Thread(target=_listen, args=[requests], daemon=True).start()
    while True:
        server.answer(replies, *requests.get())


if __name__ == "__main__":
    main()
