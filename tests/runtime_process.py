"""Checks that need their own process: they set up its devices and threads, or signal it."""

import os
import signal
import threading
import time

import pytest
import tensorflow as tf
import tf_sluice as sluice
from runtime_support import recording


@tf.function
def spin_while(flag):
    def step(i):
        return sluice.while_loop(lambda j: j < i + 2, lambda j: (j + 1,), (i,))

    return sluice.while_loop(lambda i: flag.read_value(), step, (0,))


@tf.function
def spin_compiled(flag):
    return sluice.while_loop(
        lambda x: flag & (x > 0), lambda x: (tf.sqrt(x),), (2.0,), jit_compile=True
    )


@tf.function
def spin_slowly(flag):
    nap = lambda i: (time.sleep(0.6), i)[1]
    step = lambda i: (tf.reshape(tf.numpy_function(nap, [i], tf.int32, stateful=False), []),)
    return sluice.while_loop(lambda i: flag & (i == 0), step, (0,))


def later(seconds, action):
    threading.Timer(seconds, action).start()


def interrupt():
    os.kill(os.getpid(), signal.SIGINT)


def check_variables_on_two_devices():
    variables = []
    for device in tf.config.list_logical_devices("CPU"):
        with tf.device(device.name):
            variables.append(tf.Variable(1))

    def step(i):
        variables[0].assign_add(variables[1])
        variables[1].assign_add(1)
        return (i + 1,)

    with recording() as records:
        tf.function(lambda: sluice.while_loop(lambda i: i < 3, step, (0,)))()
    assert [int(variable) for variable in variables] == [7, 4]
    assert all(record["handed_off"] for record in records) and records


def check_ctrl_c_stops_a_loop(flag):
    constructor = tf.errors.CancelledError.__init__
    for spin in (spin_slowly, spin_while, spin_compiled, spin_while):
        flag.assign(False)
        spin(flag)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        flag.assign(True)
        time.sleep(0.01)
        later(0.3, interrupt)
        with pytest.raises(KeyboardInterrupt):
            spin(flag)
        assert tf.errors.CancelledError.__init__ is constructor


def check_own_handler_lets_the_loop_finish(flag):
    signals = []
    signal.signal(signal.SIGINT, lambda number, _: signals.append(number))
    flag.assign(True)
    later(0.2, interrupt)
    later(0.5, lambda: flag.assign(False))
    spin_while(flag)
    assert signals == [signal.SIGINT]


def check_ctrl_c_spares_other_threads(flag):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    flag.assign(True)
    results = []
    worker = threading.Thread(target=lambda: results.append(spin_while(flag)))
    worker.start()
    later(0.2, interrupt)
    with pytest.raises(KeyboardInterrupt):
        time.sleep(60)
    time.sleep(0.2)
    flag.assign(False)
    worker.join()
    assert results


def main():
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    check_variables_on_two_devices()
    flag = tf.Variable(False)
    spin_while(flag)
    check_ctrl_c_stops_a_loop(flag)
    check_own_handler_lets_the_loop_finish(flag)
    check_ctrl_c_spares_other_threads(flag)


if __name__ == "__main__":
    main()
