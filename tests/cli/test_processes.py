"""What needs real processes: signals, torchrun's environment, and what is imported."""

import json
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import infometric as im
from tests import oracle
from tests.hf.tiny import EXACT, TEXTS, WORDS, assert_saved, save
from tests.processes import ENVIRONMENT

FISHER = "fisher net.py:build x.npy --family categorical"


def launch(line, *environments):
    """Run the command once for each environment, side by side, and give each exit status and output."""
    arguments = [sys.executable, "-m", "infometric", *line.split()]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    children = [subprocess.Popen(arguments, env=ENVIRONMENT | extra, **pipes) for extra in environments]
    try:
        return [(*child.communicate(timeout=180), child.returncode) for child in children]
    finally:
        for child in children:
            child.kill()


def launch_two_ranks(line, **more):
    """With the store and the variables of torchrun, but not its agent: only the command ends a rank."""
    server = socket.create_server(("127.0.0.1", 0))
    host, port = server.getsockname()
    store = dist.TCPStore(host, port, is_master=True, master_listen_fd=server.detach())
    shared = {"MASTER_ADDR": host, "MASTER_PORT": str(store.port), "WORLD_SIZE": "2", **more}
    shared["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    return launch(line, *(shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"))


@pytest.mark.parametrize("line", ["--help", "--version", "fisher --help", "merge --help"])
def test_help_imports_nothing_heavy(line):
    ((stdout, imports, status),) = launch(line, {"PYTHONPROFILEIMPORTTIME": "1"})
    assert status == 0
    assert "infometric" in stdout
    assert "click" in imports
    assert not any(name in imports for name in ("torch", "numpy", "transformers", "rich"))


def test_data_is_checked_before_torch_is_imported(command):
    Path("bad.jsonl").write_text('{"text": "a b"}\n{')
    ((_, stderr, status),) = launch("fisher model bad.jsonl", {"PYTHONPROFILEIMPORTTIME": "1"})
    assert status == 1
    assert "bad.jsonl, row 2" in stderr
    assert "torch" not in stderr


@pytest.mark.parametrize(
    ("number", "options", "expected"),
    [(signal.SIGKILL, "--checkpoint-every 0", -9), (signal.SIGINT, "", 130)],
    ids=["kill", "ctrl-c"],
)
def test_resuming_gives_the_unbroken_result(command, script, number, options, expected):
    command(f"{FISHER} -o unbroken.safetensors")
    Path("fisher.safetensors").write_text("old")
    ((_, stderr, status),) = launch(f"{FISHER} {options} --overwrite", {"SIGNAL_0": str(int(number))})
    assert status == expected
    assert ("Add --resume" in stderr) == (number == signal.SIGINT)
    assert Path("fisher.safetensors").read_text() == "old"
    Path("fisher.safetensors").unlink()

    assert "holds an unfinished run" in command.error(FISHER)
    assert "What differs: seed" in command.error(f"{FISHER} --resume --seed 1")
    assert "What differs: model" in command.error(f"{FISHER} --resume --dtype float32")
    np.save("y.npy", torch.cat([script[1][:-1], script[1][:1]]).numpy())  # the same up to its last row
    assert "What differs: data file" in command.error(f"{FISHER.replace('x.npy', 'y.npy')} --resume")

    command(f"{FISHER} --resume")
    resumed, unbroken = im.load("fisher.safetensors"), im.load("unbroken.safetensors")
    assert torch.equal(oracle.flat(resumed.diagonal()), oracle.flat(unbroken.diagonal()))
    assert torch.equal(oracle.flat(resumed.stderr()), oracle.flat(unbroken.stderr()))
    assert not Path("fisher.safetensors.checkpoint").exists()


def test_two_ranks_share_the_data_and_the_first_alone_speaks(command, script):
    first, second = launch_two_ranks(f"{FISHER} --estimator exact --device cpu --json")
    assert (first[2], second[2], second[0]) == (0, 0, "")
    assert json.loads(first[0])["examples"] == 83
    assert "batches: 6/6" in first[1]
    assert "batches" not in second[1]
    found = oracle.flat(im.load("fisher.safetensors").diagonal())
    assert oracle.distance(found, oracle.fisher(*script).diagonal()) < 1e-12


def test_two_ranks_split_the_weights(command):
    model = save("m", "GPT2LMHeadModel", n_layer=2)
    options = f"{EXACT} --shard --device cpu --batch-size 1 --checkpointing on --json"
    first, second = launch_two_ranks(f"fisher m texts.txt {options}")
    assert (first[2], second[2]) == (0, 0), first[1]
    assert "The sums are sharded too" in first[1]
    assert json.loads(first[0])["settings"]["device"] == "cpu, 2 ranks, sharded"
    texts = [torch.tensor([[WORDS.index(word) for word in text.split()]]) for text in TEXTS]
    assert_saved(model, texts, call=lambda model, ids: model(ids).logits[:, :-1])
    assert "--shard needs ranks" in command.error("fisher m texts.txt --shard")


def test_a_rank_that_dies_ends_the_job(command, script):
    first, second = launch_two_ranks(f"{FISHER} --device cpu", SIGNAL_1="9")
    assert (first[2], second[2]) == (1, -9)
    assert first[1].splitlines()[-1].startswith("Error: Rank 0 lost contact")
    assert not Path("fisher.safetensors").exists()
    assert command.json(f"{FISHER} --restart")["examples"] == 83
