"""The process that uses damaged files. It reads a case on each line, and answers with the outcome."""

import faulthandler
import json
import os
import resource
import signal
import sys
import traceback
import warnings
from pathlib import Path

import onert_train as ot
from onert_train.backends.native import library
from tests.fuzz.target import all_targets


def _count_native_calls():
    calls, loaded = [], library.load()

    def run(*arguments):
        calls[:] = [True]
        return loaded.run(*arguments)

    counting = loaded._replace(run=run)
    library.load = lambda: counting
    return calls


def _outcome(target, path):
    try:
        return {"outcome": "clean", "kind": target.exercise(path) or ""}
    except ot.Error as error:
        return {"outcome": "refused", "kind": type(error).__name__, "detail": str(error)[:300]}
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        last = ([each for each in frames if "/onert_train/" in each.filename] or frames)[-1]
        kind = f"{type(error).__name__} in {last.name} ({Path(last.filename).name}:{last.lineno})"
        return {"outcome": "finding", "kind": kind, "detail": traceback.format_exc(-8)}


def main(memory_mib, sanitized_library=None):
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    warnings.simplefilter("ignore")
    faulthandler.register(signal.SIGUSR1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sanitized_library:
        library.PATH = Path(sanitized_library)
    else:
        faulthandler.enable()
        resource.setrlimit(resource.RLIMIT_AS, (int(memory_mib) << 20,) * 2)
    targets, calls = all_targets(), _count_native_calls()
    print("{}", file=answers)
    for line in sys.stdin:
        name, path = json.loads(line)
        calls.clear()
        print(json.dumps(_outcome(targets[name], Path(path)) | {"native": bool(calls)}), file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
