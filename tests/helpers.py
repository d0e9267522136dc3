"""What several test files share: running the scripts, random checkpoints, scripted policies,
loopback servers.
"""

import base64
import gzip
import importlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from unittest import mock
from urllib.parse import parse_qs, urlsplit

from itersynth.distributed import Ranks
from itersynth.episode import Question
from itersynth.files.card import TINY
from itersynth.filtering import SIGNATURES
from itersynth.llm_judge import RUBRICS, parse_rubric, parse_verdict, read_rubric
from itersynth.parsing import parse_step, parse_text, repair
from itersynth.policy import estimate_tokens
from itersynth.runner import Job, Runner
from itersynth.settings import CACHE, CollectFlags
from itersynth.world import world_file

ROOT = Path(__file__).parent.parent
RUBRIC = read_rubric(RUBRICS / "planner.toml")
USED = {"agent": "itersynth", "prompts": "brief", "thinking": False}
SMALL_RUN = "--batch-size 2 --group-size 4 --eval-limit 4 --max-rounds 4".split()


def script(name, *flags):
    """Run a script in this process, which saves importing torch again."""
    with mock.patch.object(sys, "argv", [name, *map(str, flags)]):
        importlib.import_module(name).main()


def world(split="test"):
    """The flags that ask for the generated world, which a server does not get unasked."""
    return ["--data", str(world_file(CACHE, split)), "--corpus", str(world_file(CACHE, "corpus"))]


def launcher(ranks):
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        f"--nproc-per-node={ranks}",
    ]


def torchrun(ranks, *command, gpus=False):
    """Several ranks, on the CPU unless `gpus`: there may not be a GPU for each."""
    env = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    if gpus:
        env["CUDA_VISIBLE_DEVICES"] = os.environ.get(
            "CUDA_VISIBLE_DEVICES", ",".join("012"[:ranks])
        )
    command = [*launcher(ranks), *map(str, command)]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def wait_for(condition, job):
    deadline = time.monotonic() + 200
    while not condition():
        assert job.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)


def lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def report_data(out):
    """A report's run, and for each of its sets the episodes that it holds in full, by row."""
    packed = re.search('id="data">(.*?)<', (out / "report.html").read_text())[1].split()
    unpacked = [gzip.decompress(base64.b64decode(part)).splitlines() for part in packed]
    (run,), *sets = ([json.loads(line) for line in part] for part in unpacked)
    return run, list(map(dict, sets))


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


MOE = dict(num_experts=16, num_experts_per_tok=3, moe_intermediate_size=24, norm_topk_prob=True)
YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=128, rope_theta=1e6)


def random_checkpoint(folder, shard_size="1GB", family="qwen3", stacked=False, **changes):
    """Its head size is not hidden / heads, and its head has spare rows, as in Qwen3."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = dict(
        hidden_size=40,
        intermediate_size=56,
        num_hidden_layers=2,
        num_attention_heads=4,
        head_dim=16,
        num_key_value_heads=2,
        vocab_size=520,
        max_position_embeddings=40960,
        tie_word_embeddings=True,
    )
    sizes |= MOE if family == "qwen3_moe" else {}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **sizes | changes, rope_theta=1e6)
    model = AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        parameter.data.normal_(float("norm" in name), 0.15)
    model.save_pretrained(folder, max_shard_size=shard_size, save_original_format=not stacked)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(TINY / name, folder)
    return folder


def random_adapter(base, folder, rank=8):
    """One of ours, as if trained: its B is not zero."""
    import torch

    from itersynth.files.config import read_config
    from itersynth.run.export import export_adapter
    from itersynth.weights import empty_model

    torch.manual_seed(0)
    trained = empty_model(read_config(base, rank), 1).trained()
    weights = [(name, 0.02 * torch.randn(p.shape)) for name, p in trained.items()]
    export_adapter(base, folder, weights, USED | {"lora_rank": rank})
    return folder


def merge(adapter, folder):
    from itersynth.run.export import export_model
    from itersynth.weights import read_merged

    export_model(adapter, folder, read_merged(adapter), USED)
    return folder


def plain_logits(model, ids):
    """Our model on one sequence, with no cache, packing or sharing."""
    import numpy as np
    import torch

    from itersynth.attention import Span, SpanAttention

    device = model.embedding.device
    attention = SpanAttention(
        [Span(np.arange(len(ids)), len(ids))], model.config.num_key_value_heads, device
    )
    tokens, positions = torch.tensor(ids, device=device), torch.arange(len(ids), device=device)
    return model(tokens, positions, attention, lambda states, logits: logits(states))


def call(name="search", **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class Scripted:
    """A policy that replies from a list, or by a function of the turn.

    An exception is raised; (text,) is cut off.
    """

    window = 10**9

    def __init__(self, replies):
        remaining = None if callable(replies) else iter(replies)
        self.reply = replies if callable(replies) else lambda turn: next(remaining)

    def count(self, messages):
        return estimate_tokens(messages)

    async def respond(self, turn, max_tokens, seed):
        reply = self.reply(turn)
        if isinstance(reply, Exception):
            raise reply
        turn.response, turn.prompt_tokens = (
            reply if isinstance(reply, str) else reply[0],
            self.count(turn.messages),
        )
        return isinstance(reply, str)


def play(replies, question=None, rubric=False, **settings):
    runner = Runner(CollectFlags(**settings), Ranks())
    runner.parts.check()
    return runner.run(
        Scripted(replies), [Job(question or Question("q", "Who?", ("Ada",)), 0, 0)], rubric=rubric
    )[0]


def never_done(turn):
    if "best answer now" in turn.messages[-1].content:
        return "<answer>Ada</answer>"
    search = call(query="Bako rival")
    return {"synthesizer": "<summary>s</summary>", "researcher": f"<report>r</report>{search}"}.get(
        turn.role, search
    )


def parse_all(text):
    steps = parse_step(text, SIGNATURES), parse_step(text, SIGNATURES, True)
    return (
        steps,
        parse_text(text, "summary"),
        repair(text, SIGNATURES),
        parse_verdict(text),
        parse_rubric(text, RUBRIC),
    )


def outcome(out):
    rows = [
        {k: v for k, v in row.items() if not k.startswith("seconds")}
        for row in lines(out / "metrics.jsonl")
    ]
    return (
        rows,
        (out / "final/model.safetensors").read_bytes(),
        [lines(p) for p in sorted(out.glob("episodes/*"))],
    )


def chat_reply(content, finish_reason="stop", **more):
    choice = {
        "message": {"role": "assistant", "content": content, **more},
        "finish_reason": finish_reason,
    }
    return {"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 5}}


class Server(ThreadingHTTPServer):
    """On loopback. `handler(request)` returns JSON, or (status, JSON or bytes[, headers])."""

    request_queue_size = 256

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.handler, self.requests, self.url = handler, [], f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # a client that timed out has gone
            super().handle_error(request, client_address)

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        query = {name: values[0] for name, values in parse_qs(urlsplit(self.path).query).items()}
        request = SimpleNamespace(
            path=self.path, query=query, json=json.loads(body or "null"), headers=self.headers
        )
        self.server.requests.append(request)
        reply = self.server.handler(request)
        status, payload, *headers = reply if isinstance(reply, tuple) else (200, reply)
        payload = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(payload)} | dict(*headers)).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(payload)

    do_GET = do_POST

    def log_message(self, *arguments):
        pass
