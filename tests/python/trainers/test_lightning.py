"""ckptd.lightning.attach, with the real Trainer."""

import os
import signal
import sys
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import ckptd
import ckptd.lightning
from ckptd.__main__ import main
from support import assert_same, ckpt, full, must, needs_gpu, on_ranks, steps

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

INPUTS = torch.randn(24, 6, generator=torch.Generator().manual_seed(1))


class Noisy(Dataset):
    def __init__(self, noise):
        self.noise = noise

    def __len__(self):
        return len(INPUTS)

    def __getitem__(self, at):
        return INPUTS[at] + self.noise * torch.randn(6)


class Stopped(Exception):
    pass


class Net(lightning.LightningModule):
    """An epoch has four steps. The best is the second."""

    def __init__(self, noise=0.1, loader=None, plateau=False, stop=None, kill_after=None):
        super().__init__()
        self.save_hyperparameters("noise", logger=False)
        self.loader, self.plateau, self.stop, self.kill_after = loader, plateau, stop, kill_after
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(6, 9), nn.Dropout(noise), nn.Linear(9, 6))

    def configure_model(self):
        if self.device_mesh and not isinstance(self.layers, FSDPModule):
            fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

    def train_dataloader(self):
        data, size = Noisy(self.hparams.noise), self.trainer.world_size
        settings = dict(self.loader or {})
        if seed := settings.pop("seed", None):
            settings["generator"] = torch.Generator().manual_seed(seed)
        if self.hparams.noise == 0:  # The same batches on any number of ranks.
            sampler = DistributedSampler(data, size, self.trainer.global_rank)
            return DataLoader(data, 6 // size, sampler=sampler)
        return DataLoader(data, 6 // size, shuffle=True, **settings)

    def val_dataloader(self):
        return DataLoader(INPUTS[:6], 6)

    def training_step(self, batch, _):
        if self.global_step == self.stop and self.kill_after:
            with ckptd.open(self.kill_after[0], group=None) as run:
                next(run.follow(self.kill_after[1] - 1, timeout=60))
            os.kill(os.getpid(), signal.SIGKILL)
        if self.global_step == self.stop:
            raise Stopped
        return (self.layers(batch) - batch.sin()).square().mean()

    def validation_step(self, batch, _):
        self.log("distance", abs(self.current_epoch - 1.2), sync_dist=True)

    def test_step(self, batch):
        self.log("sum", self.layers(batch).sum(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.02)
        if self.plateau:
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "distance"}
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)]

    def on_train_end(self):
        self.final = {
            name: (one.full_tensor() if hasattr(one, "full_tensor") else one).cpu().clone()
            for name, one in self.trainer.strategy.model.state_dict().items()
        }


def make(url, saves=({},), others=(), **settings):
    if dist.is_initialized():
        rank, size = str(dist.get_rank()), dist.get_world_size()
        os.environ.update(RANK=rank, LOCAL_RANK=rank, GROUP_RANK="0", WORLD_SIZE=str(size))
        os.environ.update(LOCAL_WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
        defaults = {"devices": size, "plugins": [TorchElasticEnvironment()], "strategy": "ddp"}
        settings = defaults | {"accelerator": "cpu"} | settings
    if settings.get("strategy") == "fsdp2":
        settings["strategy"] = ModelParallelStrategy(settings["devices"], 1)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    callbacks = [*(one() for one in others), *(ModelCheckpoint(**one) for one in saves)]
    trainer = lightning.Trainer(callbacks=callbacks, **{"max_epochs": 4, **quiet, **settings})
    if url:
        ckptd.lightning.attach(trainer, url)
    return trainer


def fit(url, net=None, settings=None, **more):
    model = Net(**net or {}, **more)
    make(url, **settings or {}).fit(model)
    return {name.removeprefix("module."): one for name, one in model.final.items()}


def fit_until(url, step, net=None, settings=None):
    with pytest.raises(Stopped):
        fit(url, net, settings, stop=step)


def every(count, **more):
    return {"saves": [{"every_n_train_steps": count}], **more}


@pytest.mark.parametrize(
    ("stop", "net", "settings"),
    [
        (9, {}, {}),
        (7, {"plateau": True}, every(3)),
        full(3, {}, every(3)),
        full(9, {}, every(4)),
        full(9, {"plateau": True}, every(4, max_epochs=-1, max_steps=15)),
        full(7, {}, every(2, val_check_interval=2)),
        full(
            7, {}, {"val_check_interval": 2, "saves": [{"monitor": "distance", "save_last": True}]}
        ),
        full(3, {}, every(1, accumulate_grad_batches=2)),
        full(7, {"loader": {"seed": 5}}, every(3)),
        full(3, {"loader": {"num_workers": 1}}, every(3)),
        full(7, {"loader": {"num_workers": 1}}, every(3)),
        full(9, {"loader": {"seed": 5}}, {"reload_dataloaders_every_n_epochs": 1}),
        full(9, {}, {"reload_dataloaders_every_n_epochs": 2}),
        full(7, {}, every(3, others=[WeightAveraging])),
    ],
)
def test_a_resumed_job_ends_as_one_that_had_no_ckptd(url, stop, net, settings):
    fit_until(url, stop, net, settings)
    assert steps(url)
    resumed = fit(url, net, settings)
    assert not list(Path().rglob("*.ckpt"))
    assert_same(resumed, fit(None, net, settings))


@pytest.mark.full
@pytest.mark.parametrize(
    ("size", "strategy"),
    [
        (1, "auto"),
        (2, "ddp"),
        (2, "fsdp2"),
        pytest.param(1, "fsdp", marks=needs_gpu),
        pytest.param(1, "fsdp2", marks=needs_gpu),
    ],
)
def test_a_killed_job_ends_with_the_same_weights(url, size, strategy):
    settings = every(3, strategy=strategy, accelerator="auto" if size == 1 else "cpu")
    how = {"backend": None if strategy == "auto" else "nccl" if size == 1 else "gloo"}
    net = {"stop": 7, "kill_after": (url, 6)}
    assert on_ranks(size, fit, url, net, settings, **how) == [None] * size
    wanted = on_ranks(size, fit, None, {}, settings | {"saves": [{"save_top_k": 0}]}, **how)
    assert_same(on_ranks(size, fit, url, {}, settings, **how), wanted)


@pytest.mark.full
@pytest.mark.parametrize(
    ("first", "size", "then"), [("ddp", 1, "ddp"), ("fsdp2", 3, "fsdp2"), ("fsdp2", 3, "ddp")]
)
def test_two_ranks_resume_on_another_number(url, first, size, then):
    net = {"noise": 0}
    on_ranks(2, fit_until, url, 7, net, every(3, strategy=first))
    wanted = fit(None, net, {"accelerator": "cpu"})
    for got in on_ranks(size, fit, url, net, every(3, strategy=then)):
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-5)
    assert ckpt("show", url)["world_size"] == size


def fit_and_test(url, settings):
    model, trainer = Net(), make(url, **settings)
    trainer.fit(model)
    best = trainer.test(model, DataLoader(INPUTS, 24), ckpt_path="best", verbose=False)
    return trainer.checkpoint_callback.best_model_path, best


TOP_2 = {"saves": [{"monitor": "distance", "save_top_k": 2, "save_last": True}], "max_epochs": 5}


def test_the_top_k_stay_across_a_resume_and_the_best_is_tested(url):
    fit_until(url, 9, {}, TOP_2)
    path, best = fit_and_test(url, TOP_2 | {"default_root_dir": "elsewhere"})
    assert (steps(url), path) == ([8, 12], f"{url}@8")
    assert ckpt("show", path)["metrics"] == {"distance": pytest.approx(0.2)}
    assert best == fit_and_test(None, TOP_2)[1]


@pytest.mark.full
def test_a_sharded_model_is_tested_with_its_best_weights(url):
    settings = TOP_2 | {"strategy": "fsdp2"}
    path, best = on_ranks(2, fit_and_test, url, settings)[0]
    assert (steps(url), path) == ([8, 12], f"{url}@8")
    assert best == on_ranks(2, fit_and_test, None, settings)[0][1]


@pytest.mark.full
def test_several_callbacks_share_a_step_and_each_keeps_its_own(url):
    fit(url, {}, {"saves": [{"monitor": "distance"}, {"every_n_train_steps": 2}]})
    assert steps(url) == [8, 16]
    mixed = {"saves": [{"save_top_k": -1, "every_n_epochs": 2}, {"every_n_train_steps": 3}]}
    fit_until(f"{url}/mixed", 10, {}, mixed)
    fit(f"{url}/mixed", {}, mixed)
    assert steps(f"{url}/mixed") == [8, 15, 16]
    fit(f"{url}/all", {}, {"saves": [{"save_top_k": -1, "save_last": "link"}]})
    assert steps(f"{url}/all") == [4, 8, 12, 16]


@pytest.mark.full
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_lightning_starts_the_ranks_itself(strategy):
    Path("job.py").write_text(f"""
import sys
sys.path[:0] = {[str(Path(__file__).parent), str(Path(__file__).parents[1])]}
from test_lightning import Net, make
if __name__ == "__main__":
    settings = dict(strategy={strategy!r}, devices=2, accelerator="cpu")
    make("./run", max_epochs=int(sys.argv[1]), **settings).fit(Net())
""")
    for epochs in (1, 2):
        must(sys.executable, "job.py", str(epochs), GLOO_SOCKET_IFNAME="lo")
        assert (steps("./run"), ckpt("show", "./run")["world_size"]) == ([4 * epochs], 2)


@pytest.mark.full
def test_hooks_shape_what_is_saved_and_odd_hyperparameters_do_no_harm(url):
    class Partly(Net):
        def __init__(self):
            super().__init__()
            self.hparams["activation"] = torch.relu
            self.strict_loading, self.seen = False, None

        def on_save_checkpoint(self, checkpoint):
            del checkpoint["state_dict"]["layers.0.bias"]
            checkpoint["mine"] = self.global_step

        def on_load_checkpoint(self, checkpoint):
            self.seen = checkpoint["mine"], sorted(checkpoint["state_dict"])

    make(url, max_epochs=1).fit(Partly())
    make(url, max_epochs=2).fit(model := Partly())
    assert model.seen == (4, ["layers.0.weight", "layers.2.bias", "layers.2.weight"])


@pytest.mark.full
def test_lightnings_own_files_go_in_and_out(url):
    net = {"noise": 0}
    wanted = fit(None, net, {"saves": [{"save_top_k": -1}]})
    file = "checkpoints/epoch=1-step=8.ckpt"
    assert main(["import", file, f"{url}/imported"]) == 0
    assert_same(fit(f"{url}/imported", net), wanted)

    model, trainer = Net(**net), make(f"{url}/direct")
    trainer.fit(model, ckpt_path=file)
    assert_same(model.final, wanted)
    trainer.save_checkpoint("own.ckpt")

    assert main(["export", f"{url}/direct", "exported.ckpt"]) == 0
    longer = fit(f"{url}/direct", net, {"max_epochs": 5})
    for name in ("own.ckpt", "exported.ckpt"):
        loaded = Net.load_from_checkpoint(name, "cpu", weights_only=True)
        assert_same(dict(loaded.state_dict()), wanted)
        make(None, max_epochs=5).fit(model := Net(**net), ckpt_path=name)
        assert_same(model.final, longer)


class Stream:
    """A loader that knows its place."""

    def __init__(self):
        self.at = 0

    def __iter__(self):
        for self.at in range(self.at + 1, 100):  # noqa: B020
            yield INPUTS.roll(self.at, 0)[:6]

    def __len__(self):
        return 99

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@pytest.mark.full
@pytest.mark.parametrize(("stateful", "stop"), [(True, 7), (False, 7), (False, 3)])
def test_a_loader_that_was_made_before_the_resume_goes_on_too(url, stateful, stop):
    class Scheduled(Net):
        def train_dataloader(self):
            return Stream() if stateful else super().train_dataloader()

        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 10
            return super().configure_optimizers()

    def final(url, **more):
        model = Scheduled(loader={"num_workers": 1}, **more)
        make(url, **every(3, max_steps=10)).fit(model)
        return model.final

    with pytest.raises(Stopped):
        final(url, stop=stop)
    assert_same(final(url), final(None))


@pytest.mark.full
def test_several_optimizers_come_back_apart_from_an_import(url):
    model = nn.Linear(2, 2)
    optimizers = [torch.optim.Adam([one], lr) for lr, one in enumerate(model.parameters(), 1)]
    model(torch.ones(2)).sum().backward()
    for one in optimizers:
        one.step()
    wanted = [one.state_dict() for one in optimizers]
    file = {"pytorch-lightning_version": "2.6.0", "state_dict": model.state_dict()}
    torch.save(file | {"optimizer_states": wanted}, "in.ckpt")
    assert main(["import", "in.ckpt", url]) == main(["export", url, "out.ckpt"]) == 0
    for one, state in zip(optimizers, torch.load("out.ckpt")["optimizer_states"], strict=True):
        one.state.clear()
        one.load_state_dict(state)
    assert_same([one.state_dict() for one in optimizers], wanted)


@pytest.mark.full
def test_trials_leave_the_run_alone(url):
    make(url, fast_dev_run=True).fit(Net())
    model = Net()
    model.lr = 0.1
    lightning.pytorch.tuner.Tuner(make(url)).lr_find(model, num_training=5)
    assert ckptd.runs(url) == []


def test_what_could_not_work_is_refused_at_attach(url, monkeypatch):
    with pytest.raises(ckptd.InvalidArgument, match="save_on_exception"):
        make(url, [{"save_on_exception": True}])
    with pytest.raises(ckptd.InvalidArgument, match="already"):
        ckptd.lightning.attach(make(url), url)
    with pytest.raises(ckptd.InvalidArgument, match="not Net"):
        ckptd.lightning.attach(Net(), url)
    monkeypatch.delattr(ModelCheckpoint, "_remove_checkpoint")
    with pytest.raises(ckptd.Error, match="_remove_checkpoint is gone"):
        make(url)
