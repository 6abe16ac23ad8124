"""Models onto fresh nodes: streaming a checkpoint's tensors, and pulling a part of it."""

import gc
import json
import shutil
import subprocess
import threading
import weakref
from pathlib import Path

import pytest
import safetensors
import torch
from safetensors.torch import load_file, save_file
from transformers import CLIPConfig, CLIPModel, GPT2Config, GPT2LMHeadModel

import ckptd
import ckptd.torch
from ckptd._state import read_ahead
from support import assert_same, ckpt, needs_gpu


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(read_ahead, "_BATCH_BYTES", 8000)


def layers(count, device="cpu"):
    return {f"layer.{at}": torch.randn(1000, device=device) for at in range(count)}


def refusal(*arguments):
    with pytest.raises(subprocess.CalledProcessError) as failed:
        ckpt(*arguments)
    return failed.value.returncode, json.loads(failed.value.stdout)["error"]["message"]


def files(folder):
    return sorted(str(p.relative_to(folder)) for p in Path(folder).rglob("*") if p.is_file())


@pytest.mark.usefixtures("small_batches")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_streamed_tensors_stay_valid(url, device):
    model = layers(9) | {"large": torch.randn(5000).bfloat16(), "empty": torch.empty(0, 3)}
    rest = {"moments": [torch.ones(2), 3], "sparse": torch.eye(3).to_sparse()}
    with ckptd.open(url) as run:
        run.save({"model": model, "rest": rest, "own": ckptd.PerRank(torch.ones(1)), "lr": 1}, 1)
        run.save({"model": {"later": torch.ones(1)}, "model/later": torch.ones(1)}, 2)
        got = dict(run.tensors(1, select="model", device=device))
        assert {tensor.device.type for tensor in got.values()} == {device}
        assert_same({name: tensor.cpu() for name, tensor in got.items()}, model)
        assert list(dict(run.tensors(1)))[-3:] == ["rest/moments/0", "rest/sparse", "own"]
        assert list(dict(run.tensors(select="model/later"))) == ["later"]
        assert list(dict(run.tensors())) == ["model/later", "model%2Flater"]
        with pytest.raises(TypeError, match="select must be a str"):
            run.tensors(select=5)
        with pytest.raises(ckptd.Mismatch, match='it has "model"'):
            run.tensors(select="modle")
        with pytest.raises(ckptd.NotFound):
            run.tensors(3)


@pytest.mark.usefixtures("small_batches")
def test_a_stream_reads_one_batch_ahead_and_keeps_none(url, monkeypatch):
    made, allocate = [], ckptd._leaves.arrays.allocate

    def counting(*arguments):
        made.append(weakref.ref(tensor := allocate(*arguments)))
        return tensor

    with ckptd.open(url) as run:
        run.save(layers(20), 1)
        monkeypatch.setattr(ckptd._leaves.arrays, "allocate", counting)
        gc.disable()
        try:
            for count, _ in enumerate(run.tensors()):
                assert len(made) == min(20, count // 2 * 2 + 4)
                assert sum(one() is not None for one in made) <= 4
        finally:
            gc.enable()


@pytest.mark.usefixtures("small_batches")
def test_a_stream_holds_its_checkpoint_and_ends_when_dropped(server):
    state = layers(20)
    with ckptd.open(f"{server.url}/run", timeout=2) as run:
        run.save(state, 1)
        held, broken, dropped = (run.tensors() for _ in range(3))
        ckpt("rm", run.url, "--all")
    assert_same(dict(held), state)
    del dropped
    server.process.kill()
    with pytest.raises(ckptd.Unavailable):
        list(broken)
    assert not [one for one in threading.enumerate() if one.name.startswith("ckptd_")]


def test_one_training_checkpoint_serves_inference(url):
    config = GPT2Config(
        n_layer=1, n_embd=32, n_head=2, vocab_size=99, bos_token_id=0, eos_token_id=0
    )
    model, tokens = GPT2LMHeadModel(config).eval(), torch.arange(9)[None]
    optimizer = torch.optim.AdamW(model.parameters())
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    extra = {"config.json": config.to_json_string().encode()}
    with ckptd.torch.Checkpointer(url, model=model, optimizer=optimizer, extra=extra) as saver:
        saver.save(1)

    pulled = ckpt("pull", url, "bf16", "--select", "model", "--dtype", "bf16")
    assert pulled["bytes"] == sum(tensor.nbytes for tensor in model.state_dict().values())
    assert files("bf16") == ["model.safetensors"]
    ckpt("pull", url, "extra", "--select", "extra/", "--no-tensors")
    assert files("extra") == ["config.json"]
    stored = GPT2Config.from_pretrained("extra")
    with ckptd.open(url) as run:
        weights = dict(run.tensors(select="model"))
    streamed = GPT2LMHeadModel.from_pretrained(None, config=stored, state_dict=weights)
    assert torch.equal(streamed(tokens).logits, model(tokens).logits)
    stored.save_pretrained("bf16")
    halved = GPT2LMHeadModel.from_pretrained("bf16", dtype=torch.bfloat16)
    assert torch.equal(halved(tokens).logits, model.bfloat16()(tokens).logits)

    assert refusal("pull", url, "out", "--select", "mode") == (
        1,
        'the checkpoint has no "mode"; it has "extra", "model", "optimizer", "rng"',
    )
    assert refusal("pull", url, "out", "--dtype", "int8")[0] == 2
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("BF16", torch.bfloat16), ("fp16", torch.float16), ("float32", torch.float32)],
)
def test_a_pull_converts_as_pytorch_does(url, name, dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    halves = every.view(torch.float16).float()
    ties = (halves[1:] + halves[:-1]) / 2
    floats = {
        "f16": every.clone().view(torch.float16),
        "bf16": every.clone().view(torch.bfloat16).reshape(256, 256),
        "ties": torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2)]),
        "edges": torch.tensor([65519.9, 65520, 3.4e38, 1.00390625, 1.01171875]),
        "f32": torch.randint(-(2**31), 2**31, (1, 17 << 20), dtype=torch.int32).view(torch.float32),
        "f64": torch.tensor(1 / 3, dtype=torch.float64),
        "empty": torch.empty(3, 0),
    }
    others = {"count": torch.arange(3), "fp8": torch.ones(3).to(torch.float8_e4m3fn)}
    for tensor in floats.values():
        tensor.masked_fill_(tensor.to(dtype).isinf() & tensor.isfinite(), 0)
    with ckptd.open(url) as run:
        run.save(floats | others, 0)
    assert ckpt("pull", url, "out", "--dtype", name)["notes"] == []
    got = load_file("out/model.safetensors")
    for key, tensor in floats.items():
        wanted = tensor.to(dtype)
        assert torch.equal(got[key].isnan(), wanted.isnan())
        assert_same(*(one.masked_fill(one.isnan(), 0) for one in (got[key], wanted)), key)
    assert_same({key: got[key] for key in others}, others)


@pytest.mark.parametrize(("name", "value"), [("f16", -65520), ("bf16", 3.4e38), ("f32", 1e300)])
def test_a_pull_fails_rather_than_overflow(url, name, value):
    with ckptd.open(url) as run:
        run.save({"fits": torch.ones(3), "huge": torch.tensor([1, value], dtype=torch.float64)}, 0)
    status, message = refusal("pull", url, "new/out", "--dtype", name)
    assert (status, '"huge" has values too large' in message) == (1, True)
    assert not Path("new").exists()


def test_a_converted_folder_describes_itself(url):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    sizes["num_hidden_layers"] = 1
    config = CLIPConfig(
        text_config=sizes | {"vocab_size": 9, "dtype": "float32"},
        vision_config=sizes | {"image_size": 4, "patch_size": 2, "dtype": "float32"},
    )
    model = CLIPModel(config)
    model.save_pretrained("in/clip", max_shard_size="8KB")
    Path("in/other").mkdir()
    Path("in/other/config.json").write_text('{"dtype": "float32"}')
    shutil.copytree("in/other", "in/small", ignore=lambda _, names: set(names) - {"config.json"})
    torch.save({"w": torch.ones(2)}, "in/small/pytorch_model.bin")
    Path("in/other/model.bin").write_bytes(bytes(16 << 20))
    ckpt("push", "in", url)
    ckpt("pull", url, "all", "--dtype", "bf16")
    ckpt("pull", url, "part", "--dtype", "bf16", "--select", "clip")

    for folder in ("other", "small"):
        assert Path("all", folder, "config.json").read_text() == '{"dtype": "float32"}'
    before = Path("in/clip/config.json").read_text()
    assert before.count('"float32"') == 3
    for folder in (Path("all/clip"), Path("part")):
        assert (folder / "config.json").read_text() == before.replace('"float32"', '"bfloat16"')
        index = json.loads((folder / "model.safetensors.index.json").read_text())
        assert index["metadata"]["total_size"] == 2 * model.num_parameters()
    assert_same(CLIPModel.from_pretrained("part").state_dict(), model.bfloat16().state_dict())


@pytest.mark.parametrize(
    ("tensors", "config", "cause"),
    [
        ({"fc.qweight": torch.ones(2, 2).int()}, "{}", 'quantized (it has the I32 tensor "q/fc.qw'),
        ({}, '{"quantization_config": {"bits": 4}}', 'quantized ("q/config.json" has'),
        ({}, '{"dtype": "float32",\n}', 'cannot update "q/config.json" for F16: it is not JSON'),
    ],
)
def test_a_pull_converts_no_model_that_would_come_out_wrong(url, tensors, config, cause):
    buffers = {"position_ids": torch.arange(4)[None], "mask": torch.eye(2).bool()}
    for part, held in {"q": tensors, "plain": buffers}.items():
        Path("in", part).mkdir(parents=True)
        save_file(held | {"fc.scales": torch.ones(2)}, f"in/{part}/model.safetensors")
    Path("in/q/config.json").write_text(config)
    ckpt("push", "in", url)
    status, message = refusal("pull", url, "out", "--dtype", "f16")
    assert (status, cause in message, Path("out").exists()) == (1, True, False), message
    ckpt("pull", url, "out", "--dtype", "f16", "--select", "plain")
    got = load_file("out/model.safetensors")
    for name, tensor in (buffers | {"fc.scales": torch.ones(2).half()}).items():
        assert_same(got[name], tensor, name)


def test_a_push_stores_other_files_from_outside_only_when_told(url):
    Path("in").mkdir()
    save_file({"w": torch.ones(1)}, "weights")
    torch.save({"w": torch.ones(1)}, "pickled")
    Path("private").write_text("secret")
    Path("in/model.safetensors").symlink_to("../weights")
    Path("in/model.bin").symlink_to("../pickled")
    assert ckpt("push", "in", url)["step"] == 0
    Path("in/notes.txt").symlink_to("../private")
    status, message = refusal("push", "in", url)
    assert (status, '"notes.txt"' in message, "--follow-links" in message) == (1, True, True)
    assert ckpt("push", "in", url, "--follow-links")["step"] == 1
    ckpt("pull", url, "out")
    assert files("out") == ["model.bin", "model.safetensors", "notes.txt"]
    assert Path("out/notes.txt").read_text() == "secret"


def test_a_part_of_a_pushed_folder_keeps_its_files(url):
    weights = {"w": torch.randn(3, 3)}
    for part in ("unet", "vae"):
        Path("in", part).mkdir(parents=True)
        save_file(weights, f"in/{part}/diffusion.safetensors", {"format": "pt", "by": part})
        Path("in", part, "config.json").write_text(part)
    Path("in/vae/diffusion.bin").write_bytes(bytes(16 << 20))
    ckpt("push", "in", url)

    ckpt("pull", url, "unet", "--select", "unet")
    assert files("unet") == files("in/unet")
    for name in files("unet"):
        assert Path("unet", name).read_bytes() == Path("in/unet", name).read_bytes()
    bare = ckpt("pull", url, "bare", "--no-tensors")
    assert (bare["bytes"], bare["notes"]) == (7, ['"vae/diffusion.bin" was left out, as weights'])
    assert files("bare") == ["unet/config.json", "vae/config.json"]
    ckpt("pull", url, "one", "--select", "vae/config.json")
    assert Path("one/config.json").read_text() == "vae"
    assert "diffusion.bin" in ckpt("pull", url, "half", "--dtype", "f16")["notes"][0]
    assert files("half") == files("in")
    with safetensors.safe_open("half/vae/diffusion.safetensors", "pt") as file:
        assert file.metadata()["by"] == "vae"
        assert_same(file.get_tensor("w"), weights["w"].half())
