"""ckptd.hf.attach, with the real Trainer."""

import json
import os
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import FSDPModule

import ckptd
import ckptd.hf
from ckptd.__main__ import main
from models import llama, tokenizer
from support import assert_same, ckpt, full, needs_gpu, on_ranks, steps

TOKENS = torch.randint(0, 32, (48, 8), generator=torch.Generator().manual_seed(1))
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]


class Stopped(Exception):
    pass


class Stop(transformers.TrainerCallback):
    def __init__(self, step, url=None):
        self.step, self.url = step, url

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step and self.url:
            with ckptd.open(self.url, group=None) as run:
                next(run.follow(self.step - args.save_steps - 1, timeout=60))
            os.kill(os.getpid(), signal.SIGKILL)
        if state.global_step == self.step:
            raise Stopped


def with_lora(model):
    import peft

    config = peft.LoraConfig(r=2, lora_dropout=0.1, modules_to_save=["norm"], task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config)


def make(url, kind=transformers.Trainer, lora=False, dropout=0.1, options=None, **changes):
    size = dist.get_world_size() if dist.is_initialized() else 1
    if dist.is_initialized():
        rank = str(dist.get_rank())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=str(size), MASTER_PORT="1")
        os.environ.update(LOCAL_WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1")
    model = llama(attention_dropout=dropout)
    if (folder := changes.pop("sharded_from", None)) and size > 1:
        config = transformers.distributed.DistributedConfig(fsdp_size=size)
        model = type(model).from_pretrained(folder, distributed_config=config)
        assert isinstance(model, FSDPModule)
        changes["save_only_model"] = True  # The Trainer insists, since it could not save more.
    elif folder:
        model = type(model).from_pretrained(folder)
    settings = {
        "max_steps": 11,
        "save_steps": 3,
        "per_device_train_batch_size": 6 // size,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.01,
        "warmup_steps": 2,
        "use_cpu": size > 1 or not torch.cuda.is_available(),
        "dataloader_pin_memory": False,
        "disable_tqdm": True,
    }
    trainer = kind(
        with_lora(model) if lora else model,
        transformers.TrainingArguments("output", **settings | changes),
        train_dataset=DATA,
        eval_dataset=DATA[:6],
        processing_class=tokenizer(),
    )
    if folder:
        trainer.args.save_only_model = False
    if url:
        ckptd.hf.attach(trainer, url, **options or {})
    return trainer


def weights(trainer):
    return {
        name: (one.full_tensor() if hasattr(one, "full_tensor") else one).cpu().clone()
        for name, one in trainer.model.state_dict().items()
    }


def train(url, stop=None, settings=None):
    trainer = make(url, **settings or {})
    if stop:
        trainer.add_callback(stop)
    trainer.train()
    assert isinstance(trainer.model, FSDPModule) or "fsdp" not in (settings or {})
    return weights(trainer)


@pytest.mark.parametrize(
    ("stop", "settings"),
    [
        (7, {}),
        full(5, {"save_steps": 4}),
        full(10, {"save_strategy": "epoch", "eval_strategy": "epoch"}),
        full(7, {"lora": True}),
        full(7, {"bf16": True, "optim": "adafactor", "lr_scheduler_type": "cosine"}),
    ],
)
def test_a_resumed_job_ends_as_one_that_had_no_ckptd(url, stop, settings):
    wanted = train(None, None, settings | {"save_strategy": "no"})
    with pytest.raises(Stopped):
        train(url, Stop(stop), settings)
    assert_same(train(url, None, settings), wanted)
    assert not list(Path("output").glob("checkpoint-*"))
    saved = ckpt("ls", url)["checkpoints"]
    assert_same(train(url, None, settings), wanted)  # It has finished.
    assert ckpt("ls", url)["checkpoints"] == saved


@pytest.mark.full
@pytest.mark.parametrize(("size", "lora"), [(1, False), (2, False), (2, True)])
def test_a_killed_job_ends_with_the_same_weights(url, size, lora):
    how, settings = {"backend": "gloo" if size > 1 else None}, {"lora": lora}
    wanted = on_ranks(size, train, None, None, settings | {"save_strategy": "no"}, **how)
    assert on_ranks(size, train, url, Stop(8, url), settings, **how) == [None] * size
    assert steps(url) == [3, 6]
    assert_same(on_ranks(size, train, url, None, settings, **how), wanted)


@pytest.mark.full
@pytest.mark.parametrize("size", [1, 3])
def test_a_model_that_transformers_has_sharded_resumes_on_another_number(url, size):
    llama().save_pretrained("base")
    settings = {"sharded_from": os.path.abspath("base"), "use_cpu": True, "max_steps": 6}
    wanted = on_ranks(2, train, url, None, settings)[0]
    # On 3 ranks its own arithmetic differs, so the state is compared before any step.
    assert_same(on_ranks(size, train, url, None, settings), [wanted] * size)
    on_ranks(size, train, url, None, settings | {"max_steps": 7})
    with ckptd.open(url) as run:
        assert {one["step"].item() for one in run.load(select="optimizer/state").values()} == {7}
    assert ckpt("show", url)["world_size"] == size


@pytest.mark.full
@needs_gpu
@pytest.mark.parametrize("lora", [False, True])
def test_fsdp2_resumes_and_loads_its_best(url, lora):
    settings = BEST | {"fsdp": "full_shard", "fsdp_config": {"version": 2}, "lora": lora}
    on_ranks(1, train_until, url, 7, settings, backend="nccl")
    (best,) = on_ranks(1, train, url, None, settings, backend="nccl")
    on_ranks(1, train, f"{url}/whole", None, settings, backend="nccl")
    with ckptd.open(url) as resumed, ckptd.open(f"{url}/whole") as whole:
        assert_same(resumed.load(11, select="model"), whole.load(11, select="model"))
        for name, one in whole.load(4, select="model").items():
            assert_same(best[name], one)


def train_until(url, step, settings):
    with pytest.raises(Stopped):
        train(url, Stop(step), settings)


@pytest.mark.full
@pytest.mark.parametrize("size", [1, 3])
def test_two_ranks_resume_on_another_number(url, size):
    settings = {"dropout": 0.0}
    wanted = train(None, None, settings | {"save_strategy": "no", "use_cpu": True})
    on_ranks(2, train_until, url, 7, settings)
    for got in on_ranks(size, train, url, None, settings | {"use_cpu": True}):
        torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-4)
    assert [one["world_size"] for one in ckpt("ls", url)["checkpoints"]] == [2, 2, size, size]


class Scored(transformers.Trainer):
    """Its best step is 4, by a metric that is never logged."""

    def evaluate(self, *_, **__):
        return super().evaluate() | {"eval_score": -abs(self.state.global_step - 4.1)}


BEST = {
    "kind": Scored,
    "save_steps": 2,
    "eval_steps": 2,
    "eval_strategy": "steps",
    "load_best_model_at_end": True,
    "metric_for_best_model": "score",
}


@pytest.mark.parametrize(
    ("limit", "lora", "kept"),
    [(3, False, [4, 10, 11]), full(1, True, [4, 11]), full(None, False, [2, 4, 6, 8, 10, 11])],
)
def test_it_keeps_and_loads_the_best_from_before_a_resume(url, limit, lora, kept):
    settings = BEST | {"save_total_limit": limit, "lora": lora}
    train_until(url, 7, settings)
    trainer = make(url, **settings)
    trainer.train()
    assert steps(url) == kept
    assert trainer.state.best_model_checkpoint == f"{url}@4"
    assert_same(weights(trainer), train(None, None, settings))


@pytest.mark.full
def test_options_and_pins_keep_more_and_extra_is_resumed(url):
    extra = {"seen": 5}
    train_until(url, 3, {"save_steps": 1, "options": {"extra": extra}})
    ckpt("pin", f"{url}@1")
    extra = {"seen": 0}
    options = {"keep_every": 4, "extra": extra}
    train(url, None, {"save_steps": 1, "save_total_limit": 2, "options": options})
    assert (steps(url), extra) == ([1, 4, 8, 10, 11], {"seen": 5})


@pytest.mark.full
def test_it_starts_from_the_trainers_own_folder_or_from_another_run(url):
    wanted = train(None)
    for run, origin in (("a", "output/checkpoint-6"), ("b", f"{url}/a@9")):
        trainer = make(f"{url}/{run}")
        trainer.train(origin)
        assert_same(weights(trainer), wanted)
    assert (steps(f"{url}/a"), steps(f"{url}/b")) == ([9, 11], [11])
    with pytest.raises(ckptd.Error, match="ckpt rewind"):
        make(f"{url}/a").train(f"{url}/a@9")
    with pytest.raises(ckptd.Error, match="is False"):
        make(f"{url}/a").train(False)
    ckpt("cp", f"{url}/a@9", f"{url}/c@50")
    with pytest.raises(ckptd.Mismatch, match="at the trainer's step 9"):
        make(f"{url}/c").train()


@pytest.mark.full
def test_weights_alone_are_not_resumed_as_if_they_were_all(url):
    train_until(url, 4, {"save_only_model": True})
    assert not any(one["name"].startswith("optimizer") for one in ckpt("show", url)["tensors"])
    with pytest.raises(ckptd.Mismatch, match="only the weights"):
        train(url)


@pytest.mark.parametrize("lora", [False, full(True)])
def test_an_export_gives_the_same_logits_and_the_tokenizer(url, lora):
    trainer = make(url, lora=lora, max_steps=2)
    trainer.train()
    assert main(["export", url, "out", "--format", "hf"]) == 0
    if lora:
        import peft

        assert not any("proj.weight" in one["name"] for one in ckpt("show", url)["tensors"])
        assert json.loads(Path("out/adapter_config.json").read_text())["inference_mode"]
        loaded = peft.PeftModel.from_pretrained(llama(), "out")
    else:
        loaded = transformers.AutoModelForCausalLM.from_pretrained("out")
    assert_same(loaded.eval()(TOKENS).logits, trainer.model.cpu().eval()(TOKENS).logits)
    assert transformers.AutoTokenizer.from_pretrained("out").get_vocab() == tokenizer().get_vocab()

    assert main(["export", url, "out.pt"]) == 0
    state, wanted = torch.load("out.pt", weights_only=True), trainer.optimizer.state_dict()
    torch.testing.assert_close(state["optimizer"]["state"], wanted["state"], check_device=False)
    trainer.optimizer.load_state_dict(state["optimizer"])  # LoRA leaves one group empty.
    assert state["trainer_state"]["global_step"] == state["step"] == 2


@pytest.mark.full
def test_trl(url):
    import datasets
    import trl

    def fine_tune(url, *callbacks):
        settings = trl.SFTConfig(
            "output", max_steps=7, save_steps=3, bf16=False, per_device_train_batch_size=4
        )
        data = datasets.Dataset.from_dict({"input_ids": TOKENS.tolist()})
        trainer = trl.SFTTrainer(
            llama(attention_dropout=0.1),
            settings,
            train_dataset=data,
            processing_class=tokenizer(),
            callbacks=list(callbacks),
        )
        if url:
            ckptd.hf.attach(trainer, url)
        trainer.train()
        return weights(trainer)

    with pytest.raises(Stopped):
        fine_tune(url, Stop(5))
    assert Path("output/README.md").exists()  # Its own override has run.
    assert_same(fine_tune(url), fine_tune(None))
    assert steps(url) == [3, 6, 7]


@pytest.mark.parametrize(
    ("name", "method", "cause"),
    [
        ("_save_checkpoint", None, "_save_checkpoint is gone"),
        ("_load_rng_state", lambda self, folder: None, "takes other arguments"),
        ("_maybe_log_save_evaluate", lambda self: None, "is no longer called"),
    ],
)
def test_hooks_that_have_moved_are_refused_at_attach(url, monkeypatch, name, method, cause):
    trainer = make(None)
    monkeypatch.setattr(transformers.Trainer, name, method)
    with pytest.raises(ckptd.Error, match=cause):
        ckptd.hf.attach(trainer, url)


def test_what_could_not_work_is_refused_at_attach(url):
    class Own(transformers.Trainer):
        def _save_checkpoint(self, model, trial):
            pass

    for trainer, place, options, cause in (
        (make(None, Own), url, {}, "Own._save_checkpoint does not call"),
        (make(url), url, {}, "already"),
        (make(None), "checkpoints", {}, "nor a folder"),
        (make(None), f"{url}@3", {}, "names a step"),
        (make(None), url, {"keep": 3}, "unexpected keyword"),
        (llama(), url, {}, "takes a transformers.Trainer"),
    ):
        with pytest.raises(ckptd.InvalidArgument, match=cause):
            ckptd.hf.attach(trainer, place, **options)
