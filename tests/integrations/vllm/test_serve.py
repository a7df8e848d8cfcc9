"""`vllm serve`, as a user starts it."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import pytest
import requests
import torch

from tests.integrations.vllm.checkpoints import K
from tests.integrations.vllm.settings import SETTINGS, UNQUANTISED


def flags(settings):
    for name, value in settings.items():
        yield f"--{'no-' * (value is False)}{name.replace('_', '-')}"
        if not isinstance(value, bool):
            yield json.dumps(value) if isinstance(value, dict) else str(value)


@pytest.fixture
def server(checkpoint, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = SETTINGS | UNQUANTISED | {"host": "127.0.0.1", "port": port, "return_tokens_as_token_ids": True}
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", checkpoint("glm_moe_dsa").path]
    log, url = tmp_path / "log", f"http://127.0.0.1:{port}"
    with log.open("w") as file, requests.Session() as session:
        session.trust_env = False  # no proxy
        process = subprocess.Popen([*command, *flags(settings)], stdout=file, stderr=file, start_new_session=True)
        try:
            while "Application startup complete" not in log.read_text():
                assert process.poll() is None, log.read_text()
                time.sleep(0.5)
            yield (lambda **body: session.post(f"{url}/v1/completions", json=body).json()), log
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@pytest.mark.timeout(600)
def test_a_completion(server, checkpoint):
    complete, log = server
    prompt = torch.randint(256, (3 * K,), generator=torch.Generator().manual_seed(0)).tolist()
    (choice,) = complete(prompt=prompt, max_tokens=3, temperature=0, logprobs=0, return_token_ids=True)["choices"]
    expected = checkpoint("glm_moe_dsa").logprobs(prompt + choice["token_ids"][:-1])[-3:].max(-1)
    assert choice["token_ids"] == expected.indices.tolist()
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected.values.tolist(), abs=1e-4)
    assert log.read_text().count("serves vLLM") == 1
