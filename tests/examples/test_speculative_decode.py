import os
import re
import socket
import subprocess
import sys

import pytest


@pytest.mark.parametrize(("device", "ranks"), [("cpu", 3), pytest.param("cuda", 1, marks=pytest.mark.gpu)])
def test_sharded_speculation_emits_the_greedy_tokens(pytestconfig, device, ranks):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    root = pytestconfig.rootpath
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, (str(root), os.environ.get("PYTHONPATH"))))
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command += ["examples/speculative_decode.py", "--interleave=4", f"--device={device}"]
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, timeout=600)

    assert done.returncode == 0, done.stderr
    assert "All runs emit the same tokens" in done.stdout
    summaries = re.findall(r"(\d+) steps, (\d+) draft tokens accepted, (\d+) rejected", done.stdout)
    greedy, whole, sharded = ([int(number) for number in summary] for summary in summaries)
    assert f"sharded by {ranks}" in done.stdout
    assert sharded == whole
    steps, accepted, rejected = sharded
    assert steps < greedy[0] and accepted > 0 and rejected > 0
