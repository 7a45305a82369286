"""Makes a real server's workers fail on cue. Python loads it from PYTHONPATH at start-up.

Every batch is noted in the file `journal` of the folder that FAULTS_FOLDER names. An image whose
tag (see `rig.tagged`) is one of these words does this to its batch:

    hold    waits for as long as the folder has a file named `hold`
    crash   a segmentation fault
    last    waits like `hold`, and is answered; the worker then crashes before it reads on
    sticky  an assertion fails in a kernel, which breaks the CUDA context for good
    hang    never returns
    stuck   never finishes, while the worker goes on with other batches
    oom     an allocation fails

While warming, a worker crashes on a model named `crasher`, fails on one named `unrunnable`, and
waits for as long as the folder has a file named `cold`.
With FAULTS_NO_PINNING, CUDA refuses to pin shared memory.
A front end's event loop waits for the file `hold` to go on an image tagged `block`, and stands
still for 1 ms on each one tagged `heavy`. The process that decodes a file on the host waits
likewise on `stall`, and crashes on `fatal`.
On SIGUSR1 a front end writes the size of its heap to the file `heap`.
A process whose arguments include the word in FAULTS_LOADING touches the file `loading` as it
imports NumPy, and waits for that file to go.
FAULTS_START_SECONDS is the time allowed for warming.
FAULTS_ROOT stands in for / where the cgroup files are read.
"""

import json
import os
import re
import resource
import signal
import sys
import time
from pathlib import Path

_TAG = re.compile(rb"<tag ([\w-]+)>")


class _Stuck:
    def done(self):
        return False

    def finish(self):
        time.sleep(3600)


def _crash():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.kill(os.getpid(), signal.SIGSEGV)


def _wait_while(path):
    while path.exists():
        time.sleep(0.005)


def _break_context():
    import cupy

    source = 'extern "C" __global__ void fail(int zero) { assert(zero); }'
    cupy.RawKernel(source, "fail")((1,), (1,), (cupy.int32(0),))


def _refuse_pinning():
    from cupy.cuda import runtime

    def refuse(*_):
        raise runtime.CUDARuntimeError(801)  # cudaErrorNotSupported

    runtime.hostRegister = runtime.hostUnregister = refuse


def _sabotage(backend, folder):
    from ssdserve.server.ipc.control import HEARTBEAT_SECONDS

    launch = backend.launch
    journal = (folder / "journal").open("ab", buffering=0)

    def faulty_launch(batch):
        found = (_TAG.search(payload[:96].tobytes()) for payload in batch.payloads())
        tags = [match[1].decode() if match else "" for match in found]
        journal.write(json.dumps([os.getpid(), tags]).encode() + b"\n")
        if "hold" in tags:
            _wait_while(folder / "hold")
        if "last" in tags:
            _wait_while(folder / "hold")
            time.sleep(HEARTBEAT_SECONDS)  # so that readings are due as it finishes
            backend.take_readings = _crash
        if "crash" in tags:
            _crash()
        if "sticky" in tags:
            _break_context()
        if "hang" in tags:
            time.sleep(3600)
        if "stuck" in tags:
            return _Stuck()
        if "oom" in tags:
            raise MemoryError
        return launch(batch)

    backend.launch = faulty_launch
    return backend


def _patch_worker(folder):
    from ssdserve.server import warm_up
    from ssdserve.server.worker.backend import loading

    warm_backend = warm_up.warm_backend

    def open_faulty_backend(device, bundles, *rest):
        if "FAULTS_NO_PINNING" in os.environ:
            _refuse_pinning()
        _wait_while(folder / "cold")
        for bundle in bundles:
            with loading(bundle):
                if bundle.manifest.name == "crasher":
                    _crash()
                if bundle.manifest.name == "unrunnable":
                    raise RuntimeError("no kernel for this")
        return _sabotage(warm_backend(device, bundles, *rest), folder)

    warm_up.warm_backend = open_faulty_backend


def _patch_frontend(folder):
    from ssdserve.server.frontend.intake import Intake
    from ssdserve.server.system.malloc import heap_bytes

    signal.signal(signal.SIGUSR1, lambda *_: (folder / "heap").write_text(str(heap_bytes())))
    items = Intake.items

    def slow_items(self, contents, plans):
        heads = [bytes(file[:96]) for file in contents if isinstance(file, bytes | memoryview)]
        if any(b"<tag block>" in head for head in heads):
            (folder / "blocked").touch()
            _wait_while(folder / "hold")
        time.sleep(0.001 * sum(b"<tag heavy>" in head for head in heads))
        return items(self, contents, plans)

    Intake.items = slow_items


def _patch_decoder(folder):
    from ssdserve.preprocess.pillow import decode

    decode_on_host = decode.decode_on_host

    def faulty_decode_on_host(data, limits, allow_partial):
        if b"<tag stall>" in data[:96]:
            decode.probe(data, limits)  # a file that is too large for this process moves on
            (folder / "stalled").touch()
            _wait_while(folder / "hold")
        if b"<tag fatal>" in data[:96]:
            _crash()
        return decode_on_host(data, limits, allow_partial)

    decode.decode_on_host = faulty_decode_on_host


def _pause_in_imports(event, arguments):
    if event == "import" and arguments[0] == "numpy":
        (loading := Path(os.environ["FAULTS_FOLDER"], "loading")).touch()
        _wait_while(loading)


if os.environ.get("FAULTS_LOADING") in sys.orig_argv:
    sys.addaudithook(_pause_in_imports)
if "FAULTS_FOLDER" in os.environ and "frontend" in sys.orig_argv:
    _patch_frontend(Path(os.environ["FAULTS_FOLDER"]))
if "FAULTS_FOLDER" in os.environ and "ssdserve.preprocess.pillow.helper" in sys.orig_argv:
    _patch_decoder(Path(os.environ["FAULTS_FOLDER"]))
if "FAULTS_START_SECONDS" in os.environ and "serve" in sys.orig_argv:
    from ssdserve.server.supervisor import children

    children.START_SECONDS = float(os.environ["FAULTS_START_SECONDS"])
if "FAULTS_FOLDER" in os.environ and "worker" in sys.orig_argv:
    _patch_worker(Path(os.environ["FAULTS_FOLDER"]))
if "FAULTS_ROOT" in os.environ and "serve" in sys.orig_argv:
    from ssdserve.system.cgroups import memory_limit
    from ssdserve.system.cpu_limit import cpu_limit

    cpu_limit.__defaults__ = memory_limit.__defaults__ = (Path(os.environ["FAULTS_ROOT"]),)
