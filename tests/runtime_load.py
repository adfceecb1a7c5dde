"""Sluice under load and past its limits, in a process of its own so that memory can be measured.

Run with `--full` for the long version, and with names of checks to run only those.
"""

import concurrent.futures
import contextlib
import ctypes
import gc
import os
import pathlib
import re
import resource
import sys
import tempfile
import time

import numpy as np
import pytest
import tensorflow as tf
import tf_sluice as sluice
from legacy.v1_programs import nest_of_conds
from runtime_support import compiling_at_once, recording
from tf_sluice.legacy import model_files
from tf_sluice.library import native

v1 = tf.compat.v1
IS_FULL = "--full" in sys.argv
# AddressSanitizer holds on to freed memory, and reserves terabytes of addresses.
MEASURES_MEMORY = "asan" not in os.environ.get("LD_PRELOAD", "")


class MallocInfo(ctypes.Structure):
    _fields_ = [(f"field{k}", ctypes.c_size_t) for k in range(10)]


def status(field):
    return int(re.findall(rf"{field}:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[0])


def usage():
    """Kilobytes allocated, resident and holding compiled code, and threads."""
    while native.is_compiling():
        time.sleep(0.01)
    gc.collect()
    mallinfo = ctypes.CDLL("libc.so.6").mallinfo2
    mallinfo.restype = MallocInfo
    heap = mallinfo()
    maps = pathlib.Path("/proc/self/maps").read_text()
    code = re.findall(r"^(\w+)-(\w+) r.xp \w+ 00:00 0 *$", maps, re.MULTILINE)
    return {
        "heap": (heap.field4 + heap.field7) // 1024,  # Mapped blocks, and others in use.
        "resident": status("VmRSS"),
        "code": sum(int(end, 16) - int(start, 16) for start, end in code) // 1024,
        "threads": status("Threads"),
    }


def growth_since(before):
    return {name: now - before[name] for name, now in usage().items()}


def check_threads_share_a_function():
    @tf.function(autograph=False)
    def function(n, x):
        step = lambda i, s, x: (i + 1, (s * 31 + i) % 1009, x + 1)
        return sluice.while_loop(lambda i, *_: i < n, step, (0, n, x))[1:]

    def calls(thread, count):
        n = want = 2000 + thread
        for i in range(n):
            want = (want * 31 + i) % 1009
        x = np.arange(16, dtype=np.float32) * thread
        arguments, moved = (tf.constant(n), tf.constant(x)), x + n
        for _ in range(count):
            total, y = function(*arguments)
            assert int(total) == want and (y.numpy() == moved).all()

    def from_eight_threads(count):
        with recording() as records:
            list(pool.map(calls, range(8), [count] * 8))
        return sum(record["compiled_trips"] for record in records)

    count = 100_000 if IS_FULL else 400
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert from_eight_threads(1) == 0
        deadline = time.monotonic() + 120
        while not from_eight_threads(50):
            assert time.monotonic() < deadline
        usage()
        from_eight_threads(200)
        before = usage()
        compiled = from_eight_threads(count)
        growth = growth_since(before)
    print(f"8 threads, {count} calls each, {compiled} iterations compiled: {growth}")
    assert growth["heap"] < 512 or not MEASURES_MEMORY


def check_dropped_functions_are_freed():
    weights, queue = tf.Variable(1.0), tf.queue.FIFOQueue(1, tf.float32, [[64]])

    def use_and_drop(k):
        # A plan holds the constant, which therefore shows if the plan stays.
        table = np.full(2**15, 1, np.float32)
        waits = k % 4 == 3

        def step(x, i):
            if waits:
                queue.enqueue(x)
                x = queue.dequeue()
            return x + tf.gather(table, i) * weights

        options = {"jit_compile": [False, None, True, None][k % 4]}
        loop = lambda steps: sluice.scan(step, steps, tf.fill([64], float(k)), **options)
        with compiling_at_once(), recording() as records:
            function = tf.function(loop, autograph=False)
            for _ in range(3):
                assert function(tf.range(3))[-1, 0] == k + 3
        assert any(record["compiled_trips"] for record in records) == (k % 4 == 1)

    count = 2000 if IS_FULL else 24
    for k in range(8):
        use_and_drop(k)
    before = usage()
    for k in range(count):
        use_and_drop(k)
    growth = growth_since(before)
    print(f"{count} functions dropped: {growth}")
    assert growth["code"] <= 0 and growth["threads"] <= 2
    assert growth["heap"] < 32 * count or not MEASURES_MEMORY


@contextlib.contextmanager
def capped(what):
    """Caps the memory that the block may add, and kills the process if it uses too much time."""
    caps = {resource.RLIMIT_CPU: int(time.process_time()) + (10 if MEASURES_MEMORY else 100)}
    if MEASURES_MEMORY:
        caps[resource.RLIMIT_DATA] = (status("VmData") << 10) + 2**30
    before = {kind: resource.getrlimit(kind) for kind in caps}
    for kind, cap in caps.items():
        resource.setrlimit(kind, (cap, before[kind][1]))
    start = time.process_time()
    yield
    print(f"{what}: {time.process_time() - start:.2f} s")
    for kind, limits in before.items():
        resource.setrlimit(kind, limits)


def check_the_converter_refuses_input_past_its_limits():
    with tempfile.NamedTemporaryFile() as huge:
        huge.truncate(2**34)
        with capped("a 16 GiB file"), pytest.raises(ValueError, match="larger than 2 GiB"):
            model_files.read(huge.name)
    deep = nest_of_conds(20_000)
    with capped("20,000 nested conds"), pytest.raises(ValueError, match="more than 4096 deep"):
        sluice.functionalize(deep)
    deep = v1.GraphDef(node=deep.node[:1])
    for level in range(20_000):
        attr = {"T": v1.AttrValue(type=1), "frame_name": v1.AttrValue(s=b"frame%d" % level)}
        deep.node.add(name=f"enter{level}", op="Enter", input=[deep.node[-1].name], attr=attr)
    with capped("20,000 nested loops"), pytest.raises(ValueError, match="more than 4096 deep"):
        sluice.functionalize(deep)
    wide = v1.GraphDef(node=deep.node[:1])
    attr = {"T": v1.AttrValue(type=1), "num": v1.AttrValue(i=2**31 - 1)}
    wide.node.add(name="rows", op="Unpack", input=[wide.node[0].name], attr=attr)
    with capped("2 billion outputs"), pytest.raises(ValueError, match="the limit is 65536"):
        sluice.functionalize(wide)


def run_nest(op, depth, width):
    """Runs conditionals nested `depth` deep, in which each function holds `width` of the next."""

    def add_cond(nodes, name, op, x, level):
        node = nodes.add(name=name, op=op, input=[x, x])
        node.attr["Tcond"].type = tf.float32.as_datatype_enum
        for key in ("Tin", "Tout"):
            node.attr[key].list.type.append(tf.float32.as_datatype_enum)
        node.attr["then_branch"].func.name = f"level{level}"
        node.attr["else_branch"].func.name = f"level{depth}"

    with tf.Graph().as_default() as graph:
        v1.placeholder(tf.float32, [], "x")
    graph_def = graph.as_graph_def()
    add_cond(graph_def.node, "nest", op, "x", 1)
    for level in range(1, depth + 1):
        function = graph_def.library.function.add()
        function.signature.name = f"level{level}"
        function.signature.input_arg.add(name="x", type=tf.float32.as_datatype_enum)
        function.signature.output_arg.add(name="y", type=tf.float32.as_datatype_enum)
        x = "x"
        for k in range(width if level < depth else 0):
            add_cond(function.node_def, f"cond{k}", "SluiceStatelessIf", x, level + 1)
            x = f"cond{k}:output:0"
        function.ret["y"] = x
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(graph_def, name="")
        return session.run("nest:0", {"x:0": 2})


def check_the_kernels_refuse_input_past_their_limits():
    for op, limit in [("SluiceIf", 500), ("SluiceXlaIf", 200)]:
        assert run_nest(op, limit, 1) == 2
        for depth, width, message in [(5000, 1, f"{limit} deep"), (60, 2, "over 2000000 nodes")]:
            with (
                capped(f"{op}, {depth} deep and {width} wide"),
                pytest.raises(tf.errors.InvalidArgumentError, match=message),
            ):
                run_nest(op, depth, width)


if __name__ == "__main__":
    tf.get_logger().setLevel("ERROR")
    wanted = [word for word in sys.argv[1:] if word != "--full"] or [""]
    for name, check in list(globals().items()):
        if name.startswith("check_") and any(word in name for word in wanted):
            check()
