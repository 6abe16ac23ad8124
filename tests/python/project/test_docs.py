"""Runs the examples of the README and the docs, and follows their links."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed.checkpoint as dcp
from transformers import LlamaConfig, LlamaForCausalLM

import ckptd
from models import llama
from support import (
    CHECKOUT,
    ISOLATED,
    Server,
    assert_same,
    ckpt,
    full,
    must,
    needs_gpu,
    on_ranks,
    steps,
)

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]
SCRIPT = CHECKOUT / "examples/train.py"

# Lines that are left out, by why they are.
NOT_RUN = {
    "they build or test the project": r"\./dev |bazel|.*pytest |tests/|\S+ bazel-bin/",
    "they change the machine": r"sudo |pip install |python3 -m venv ",
    "the script has a test of its own": r"python examples/train.py",
    "they need a GPU": r"(setsid )?ckpt (run|suspend|resume) |vllm |.*compute-sanitizer",
    "they need another service": r"docker |kubectl |.*sbatch ",
}


class Example(NamedTuple):
    page: str
    text: str


def examples(language):
    return [
        Example(page.name, text)
        for page in PAGES
        for text in re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)
    ]


def runnable(example):
    lines = example.text.replace("\\\n", " ").splitlines()
    left_out = "|".join(["#|$", *NOT_RUN.values()])
    return "\n".join(line for line in lines if not re.match(left_out, line))


def name_of(example):
    return f"{example.page}: {example.text.splitlines()[0][:40]}"


def with_marks(example):
    marks = [needs_gpu] * ("Arena" in example.text)
    marks += [pytest.mark.full] * ("python -m ckptd" in example.text)  # Each line imports PyTorch.
    return pytest.param(example, marks=marks, id=name_of(example))


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """The files that the examples name, and a store with a model and a training run."""
    folder = tmp_path_factory.mktemp("prepared")
    sizes = dict.fromkeys(["hidden_size", "intermediate_size", "vocab_size"], 8)
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2))
    for name in ("llama", "gpt2"):
        model.save_pretrained(folder / name)
    with Server(folder / "prepared-store") as server:
        ckpt("push", folder / "llama", f"{server.url}/models/llama")
        with ckptd.open(f"{server.url}/llama") as run:
            run.save({"model": model.state_dict()}, 9000)
    for name in ("mnt/nvme0/ckptd", "mnt/nvme1/ckptd", "etc/ckptd"):
        (folder / name).mkdir(parents=True)
    must(
        *["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"],
        *["-keyout", folder / "server.key", "-out", folder / "server.pem"],
    )
    shutil.copy(folder / "server.pem", folder / "ca.pem")
    (folder / "dist").symlink_to(CHECKOUT / "dist")
    return folder


SHELL = """
set -e
source "$CHECKOUT/tools/server.sh"
unset http_proxy https_proxy HTTP_PROXY HTTPS_PROXY
ip link set lo up
ip address add 10.0.0.1/24 dev lo
ckptd() {
  [[ $1 != token ]] || { command ckptd "$@"; return; }
  log=$(mktemp -p .)
  command ckptd "$@" >"$log" 2>&1 &
  await_line '^listening on' "$log" $!
}
"""
A_SERVER = "ckptd --data-dir prepared-store --metrics-listen 127.0.0.1\n"
A_TOKEN = """
ckptd token admin --tokens etc/ckptd/tokens --write / >admin.token
export CKPT_TOKEN_FILE=admin.token
"""
THE_REST_OF_A_CLUSTER = """
etcd --{listen,advertise}-client-urls=http://10.0.0.1:2379 >etcd.log 2>&1 &
await_line 'serving .*client' etcd.log $!
mkdir second
ckptd --data-dir second --listen 10.0.0.12 --tokens etc/ckptd/tokens --etcd 10.0.0.1
"""


@pytest.mark.parametrize(
    "example",
    [with_marks(one) for one in examples("sh") if runnable(one) and "g++" not in one.text],
)
def test_a_shell_example(example, prepared):
    shutil.copytree(prepared, ".", symlinks=True, dirs_exist_ok=True)
    script = re.sub(r"/(mnt|etc)/", r"\1/", runnable(example)).replace("//store", "//localhost")
    script = re.sub(r"(--add|--retire) ", r"\1 $PWD/", script)
    if "--no-tensors" in script:
        shutil.rmtree("llama")
    if "--etcd" in script:
        script = A_TOKEN + THE_REST_OF_A_CLUSTER + script
    elif "--data-dir" not in script:
        Path("trainer.token").write_text("ckptd_token_" + "0" * 64)
        script = A_SERVER + script
    elif "--tokens" in script and "ckptd token" not in script:
        script = A_TOKEN + script
    must(*ISOLATED, "bash", "-c", SHELL + script, CHECKOUT=str(CHECKOUT))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    "example",
    [
        with_marks(one)
        for one in examples("python")
        if one.text != SCRIPT.read_text()
        and one.page not in ("README.md", "recipes.md", "trainers.md")
    ],
)
def test_a_python_example(example, prepared, url):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ckpt("push", prepared / "llama", f"{url}/models/llama")
    model = torch.nn.Linear(2, 2, device=device)
    opt = torch.optim.AdamW(model.parameters())

    def train_step():
        model(torch.ones(2, device=device)).sum().backward()
        opt.step()

    scope = {
        **{"ckptd": ckptd, "dcp": dcp, "json": json, "url": f"{url}/llama", "steps": 200},
        **{"LlamaConfig": LlamaConfig, "LlamaForCausalLM": LlamaForCausalLM},
        **{"model": model, "opt": opt, "sched": torch.optim.lr_scheduler.StepLR(opt, 50)},
        **{"state": {"model": model.state_dict()}, "train_step": train_step},
        **dict.fromkeys(["build_model", "build_cache"], lambda: torch.ones(9, device=device)),
        "wait_for_a_request": lambda: None,
    }
    text = re.sub(r"ckpt://(store|127.0.0.1)", url, example.text)
    exec(text.replace('"cuda"', repr(device)), scope)
    if "Arena" in example.text:
        assert scope["model"].sum() == 9
    elif "from_pretrained" in example.text:
        stored = LlamaForCausalLM.from_pretrained(prepared / "llama")
        assert torch.equal(scope["model"].lm_head.weight.cpu(), stored.lm_head.weight)
    elif "samples_seen" in example.text:
        exec(text, scope)
        assert scope["extra"] == {"samples_seen": 64}
    elif "bytes_on_link" in example.text:
        assert 0.68 < scope["report"].bytes_on_link / scope["report"].bytes_sent < 0.72
    elif "./checkpoints" in example.text:
        assert steps("./checkpoints") == [100, 200]
    else:
        run = next((one for one in ("positions", "policy") if f"/{one}" in text), "llama")
        assert steps(f"{url}/{run}") == [100, 200]


@pytest.mark.parametrize("page", ["README.md", full("getting-started.md")])
def test_the_first_script_resumes_after_a_kill(page):
    script = next(one.text for one in examples("python") if one.page == page)
    assert page == "README.md" or script == SCRIPT.read_text()
    Path("script.py").write_text(script)

    def three_lines():
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen([sys.executable, "script.py"], **pipes) as job:
            lines = [job.stdout.readline() for _ in range(3)]
            job.kill()
        return lines

    first, again = three_lines(), three_lines()
    assert first[0].endswith("checkpoints: new run\n")
    assert "checkpoints: resumed step" in again[0]
    assert re.search(r"\d+", again[1])[0] != re.search(r"\d+", first[1])[0]


def test_the_recipes(capsys):
    model, losses = torch.nn.Linear(2, 2), iter([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8])
    opt = torch.optim.AdamW(model.parameters())

    def train_step(batch=None):
        loss = model(torch.ones(2) if batch is None else batch).sum()
        loss.backward()
        opt.step()
        return loss

    scope = {"model": model, "opt": opt, "train_step": train_step, "evaluate": losses.__next__}
    scope |= {"dataset": torch.ones(800, 2), "steps": 600}
    for example in examples("python"):
        if example.page == "recipes.md":
            exec(example.text.replace("timeout=600", "timeout=0"), scope)
    wanted = {"main": [100, 200], "tuned": [100, 200, 300, 500, 600], "slower": [101]}
    wanted |= {"classifier": [1], "spot": [*range(100, 700, 100)]}
    assert {name: steps(f"./{name}") for name in wanted} == wanted
    assert capsys.readouterr().out == "100 0.7\n200 0.8\n"


def example_with(text):
    return next(one.text for one in examples("python") if text in one.text)


@pytest.mark.full
def test_the_example_for_transformers():
    rows = torch.ones(8, 4, dtype=torch.long)
    scope = {"model": llama(), "dataset": [{"input_ids": row, "labels": row} for row in rows]}
    exec(example_with("ckptd.hf.attach"), scope)
    assert steps("./checkpoints") == [200, 300]


@pytest.mark.full
def test_the_example_for_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            self.log("loss", self.weight.square())
            return self.weight.square()

        test_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    scope = {"module": Module(), "loader": torch.utils.data.DataLoader(torch.ones(2))}
    exec(example_with("ckptd.lightning.attach"), scope)
    assert steps("./checkpoints") == [4, 6]


def accelerate_until(folder, last):
    os.makedirs(folder, exist_ok=True)
    os.chdir(folder)
    if torch.distributed.is_initialized():
        rank = str(torch.distributed.get_rank())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        os.environ.update(ACCELERATE_USE_CPU="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 3)
    opt = torch.optim.AdamW(model.parameters())
    loader = torch.utils.data.DataLoader(torch.randn(56, 3), 4, shuffle=True)
    scope = {"model": model, "opt": opt, "loader": loader, "steps": last}
    scope["sched"] = torch.optim.lr_scheduler.StepLR(opt, 30)
    seeded = "dataloader_config=accelerate.DataLoaderConfiguration(use_seedable_sampler=True)"
    exec(example_with("Accelerator()").replace("Accelerator()", f"Accelerator({seeded})"), scope)
    return scope["accelerator"].num_processes, model.weight.detach().cpu()


@pytest.mark.full
@pytest.mark.parametrize("size", [1, 2])
def test_the_recipe_for_accelerate_resumes_exactly(size, tmp_path):
    how = {"backend": "gloo" if size > 1 else None}
    wanted = on_ranks(size, accelerate_until, tmp_path / "whole", 220, **how)
    on_ranks(size, accelerate_until, tmp_path / "resumed", 130, **how)
    assert_same(on_ranks(size, accelerate_until, tmp_path / "resumed", 220, **how), wanted)
    assert (wanted[0][0], steps("./resumed/checkpoints")) == (size, [100, 200])


PROGRAM = """
#include <ckpt/ckpt.hpp>
int main() {
  std::vector<char> memory(4096 * 4096 * 2);
  void *gpu_pointer = memory.data(), *ptr = gpu_pointer, *ptr2 = gpu_pointer, *stream = nullptr;
  std::string rng_string = "seed";
  const int rank = 0, step = 100;
  ckpt::State state;
  %s
}
"""


def test_the_cpp_examples(url):
    blocks = [re.sub(r"#include.*|int main\(\)", "", one.text) for one in examples("cpp")]
    body = re.sub(r"ckpt://(store|127.0.0.1)", url, "".join(f"{{{block}}}" for block in blocks))
    Path("job.cc").write_text(PROGRAM % body)
    Path("dist").symlink_to(CHECKOUT / "dist")
    (build,) = {one.text for one in examples("sh") if "g++" in one.text}
    must("bash", "-ec", build + "./a.out")
    assert steps(f"{url}/llama") == [100]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
    assert [
        page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()
    ] == []
