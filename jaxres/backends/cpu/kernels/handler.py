"""A kernel as a handler of XLA's foreign function interface, whose tasks run on XLA's own threads.

The numbers are places of 64-bit words in the structures of `xla/ffi/api/c_api.h`. `machine.FFI_VERSIONS` lists
the versions of that header for which they are right.
"""

from collections.abc import Callable

from jaxres.backends.cpu.kernels.code import Code, Int, Pointer

_VERSION = 3 << 32  # Two 32-bit integers: major 0, minor 3.
_FRAME_EXTENSION = 1
_FRAME_API = 2
_FRAME_CONTEXT = 3
_FRAME_ARGUMENTS = 9
_FRAME_RESULT_COUNT = 12
_FRAME_RESULTS = 14
_FRAME_ATTRIBUTES = 20
_API_DESTROY_ERROR = 8
_API_SCHEDULE = 17
_BUFFER_DATA = 3
_BUFFER_RANK = 4
_BUFFER_SHAPE = 5
_ARRAY_DATA = 2
_EXTENSION_METADATA = 3
_METADATA_VERSION = 3
_HUGE_PAGE = 2**21
_MADV_HUGEPAGE = 14

TASKS, WORKERS, SCRATCH, OWN = range(4)
"""The places in a call's one attribute, an array of integers. The kernel's own numbers start at OWN."""
_FRAME, _TASK, _COUNT, _TAKEN, _DONE, _JOINED, _HOLDERS = range(7)  # In a job.


def numbers(frame: Pointer) -> Pointer:
    """The call's attribute."""
    return frame.read(Pointer, _FRAME_ATTRIBUTES).read(Pointer, 0).read(Pointer, _ARRAY_DATA)


def argument(frame: Pointer, index: int) -> Pointer:
    """The values of one of the call's arguments."""
    return frame.read(Pointer, _FRAME_ARGUMENTS).read(Pointer, index).read(Pointer, _BUFFER_DATA)


def result(frame: Pointer, index: int) -> Pointer:
    """The room for one of the call's results."""
    return frame.read(Pointer, _FRAME_RESULTS).read(Pointer, index).read(Pointer, _BUFFER_DATA)


def module(name: str, lanes: int, task: Callable[[Code, Pointer, Int, Int], None]) -> str:
    """The IR of a handler that runs `task(code, frame, task number, worker number)` for every task of a call."""

    def handle(code: Code, frame: Pointer) -> None:
        extension = frame.read(Int, _FRAME_EXTENSION)
        asks_version = code.variable(extension > 0)
        with code.when(asks_version.value):
            kind = frame.read(Pointer, _FRAME_EXTENSION).read(Int, 1) % 2**32
            asks_version.value = kind.equals(1)
        with code.when(asks_version.value):
            metadata = frame.read(Pointer, _FRAME_EXTENSION).read(Pointer, _EXTENSION_METADATA)
            metadata.write([_VERSION, 0], _METADATA_VERSION)
            code.do("ret ptr null")
        own = Pointer(code, code.define(f"{name}.task", (Pointer, Int, Int), task))
        Pointer(code, code.define("run", (Pointer, Pointer), _run))(frame, own)

    functions: dict[str, str] = {}
    Code(lanes, functions).define(name, (Pointer,), handle)
    return "\n".join(functions.values())


def _run(code: Code, frame: Pointer, task: Pointer) -> None:
    """Works beside the helpers, and waits only for tasks that have begun.

    Waiting for the helpers themselves could deadlock, as every thread of the pool may be in a kernel. A late
    helper finds no task left and touches only the job, which its last holder frees.
    """
    api = frame.read(Pointer, _FRAME_API)
    tasks, workers = (numbers(frame).read(Int, i) for i in (TASKS, WORKERS))
    _ask_for_huge_pages(code, frame)
    job = Pointer(code, code.call("ptr", "malloc", code.integer(64)))
    job.write([frame, task, tasks, 0, 0, 0, workers])
    helper, request = Pointer(code, code.define("help", (Pointer,), _help)), code.words(5)
    for _ in code.range(workers - 1):
        request.write([40, 0, frame.read(Pointer, _FRAME_CONTEXT), helper, job])
        request.write([24, 0, api.read(Pointer, _API_SCHEDULE)(request)])
        with code.when(request.read(Int, 2) > 0):  # There is no pool, so this thread does all the work.
            api.read(Pointer, _API_DESTROY_ERROR)(request)
            job.count(_HOLDERS, -1)
    _work(code, job)
    with code.loop(lambda: job.count(_DONE, 0) < tasks):
        code.call("i32", "sched_yield")
    _release(code, job)


def _ask_for_huge_pages(code: Code, frame: Pointer) -> None:
    """XLA maps its working memory anew for every run, and small pages would cost a quarter of a step."""
    for index in code.range(frame.read(Int, _FRAME_RESULT_COUNT)):
        buffer = frame.read(Pointer, _FRAME_RESULTS).read(Pointer, index)
        size = code.variable(code.integer(4))
        for axis in code.range(buffer.read(Int, _BUFFER_RANK)):
            size.value *= buffer.read(Pointer, _BUFFER_SHAPE).read(Int, axis)
        with code.when(size.value >= _HUGE_PAGE // 2):
            before = buffer.read(Int, _BUFFER_DATA) % _HUGE_PAGE
            start = buffer.read(Pointer, _BUFFER_DATA).step("i8", before * -1)
            length = (before + size.value).parts(_HUGE_PAGE) * _HUGE_PAGE
            code.call("i32", "madvise", start, length, f"i32 {_MADV_HUGEPAGE}")


def _help(code: Code, job: Pointer) -> None:
    _work(code, job)
    _release(code, job)


def _work(code: Code, job: Pointer) -> None:
    worker, task = job.count(_JOINED, 1), code.variable(job.count(_TAKEN, 1))
    with code.loop(lambda: task.value < job.read(Int, _COUNT)):
        job.read(Pointer, _TASK)(job.read(Pointer, _FRAME), task.value, worker)
        job.count(_DONE, 1)
        task.value = job.count(_TAKEN, 1)


def _release(code: Code, job: Pointer) -> None:
    with code.when(job.count(_HOLDERS, -1).equals(1)):
        code.call("void", "free", job)
