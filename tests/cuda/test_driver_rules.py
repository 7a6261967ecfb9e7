"""Rules of the real driver that the runtime could break without any sign on a simpler model."""

import numpy as np
import pytest

import treadle as wp


@pytest.mark.parametrize("peer_access", [0, 1])
def test_pool_memory_crosses_devices_without_peer_access(double, peer_access):
    double.set(peer_access=peer_access)
    source = wp.array(np.arange(8, dtype=np.float32), device="cuda:0")
    assert source.to("cuda:1").numpy().tolist() == list(range(8))


def test_ctrl_c_interrupts_a_download_that_waits_for_an_endless_kernel(double):
    """The driver's own wait, in a copy to pageable memory, cannot be interrupted."""
    script = """
        import os, signal, threading

        @wp.kernel
        def endless(a: wp.array(dtype=int)):
            while wp.atomic_add(a, 0, 0) == 0:
                pass

        a = wp.zeros(1, dtype=int, device="cuda:0")
        wp.launch(endless, 1, [a], device="cuda:0")
        try:
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            a.numpy()
        except KeyboardInterrupt:
            print(a.numpy())
    """
    assert double.run_script(script).stdout == "[0]\n"
