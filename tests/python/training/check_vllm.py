"""The plugin against the real vLLM, which is too large for the default run. It needs no GPU.

pip install vllm==0.36.0 pytest dist/*.whl && pytest tests/python/training/check_vllm.py
"""

import json
import os
from unittest import mock

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Qwen3MoeConfig, Qwen3MoeForCausalLM

import ckptd
from support import assert_same, ckpt, on_ranks
from watched import Watched

ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
}


def load_in_turn(*commands):
    return [load(*words) for words in commands]


def load(*words, then=None):
    """From a command line to this rank's parameters, as a worker does it."""
    from vllm.config import set_current_vllm_config
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    from vllm.utils.torch_utils import set_default_torch_dtype

    size, rank = torch.distributed.get_world_size(), torch.distributed.get_rank()
    usual = ["--skip-tokenizer-init", "--enforce-eager", "--tensor-parallel-size", str(size)]
    parsed = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args([*usual, *words])
    # vLLM's CPU kernels need triton-cpu, which is not on PyPI. Loading runs none.
    with mock.patch("vllm.triton_utils.HAS_TRITON", True):
        config = EngineArgs.from_cli_args(parsed).create_engine_config()
    with set_current_vllm_config(config):
        init_distributed_environment(size, rank, local_rank=rank, backend="gloo")
        ensure_model_parallel_initialized(size, 1)
        try:
            loader = get_model_loader(config.load_config)
            loader.download_model(config.model_config)
            with set_default_torch_dtype(config.model_config.dtype):
                model = loader.create_model(config, config.model_config)
            loader.load_weights(model, config.model_config)
            if url := os.environ.get("THEN_SAVE_AND_RELOAD"):
                with ckptd.open(url, group=None) as run:
                    run.save({"lm_head.weight": torch.zeros_like(model.lm_head.weight)}, 9)
                get_model_loader(config.load_config).load_weights(model, config.model_config)
            if then:
                return then(config, model)
        except (ckptd.Error, ValueError) as error:
            return str(error)
    return parameters(model)


def parameters(model):
    return {
        name: value.detach().clone().as_subclass(torch.Tensor)
        for name, value in model.state_dict().items()
    }


def load_and_follow(url, folders):
    """Returns what a load from each folder gives, and what the updates to steps 1, 2... give."""
    from vllm.distributed.weight_transfer import WeightTransferEngineFactory
    from vllm.model_executor.model_loader.reload import direct

    from ckptd._state.update_plan import UpdatePlan

    def follow(config, model):
        direct.record_checkpoint_layout(model)
        engine = WeightTransferEngineFactory.create_engine(
            config.weight_transfer_config, config, torch.device("cpu"), model
        )
        results = []
        for step in range(1, len(folders)):
            engine.init_transfer_engine(engine.parse_init_info({"url": url, "fetch": step}))
            engine.start_weight_update()
            engine.receive_weights(engine.parse_update_info({"step": step}))
            # On the CPU, vLLM's processing would repack the weights, for kernels that are not here.
            with mock.patch("vllm.model_executor.model_loader.utils.process_weights_after_loading"):
                engine.finish_weight_update()
            results.append(parameters(model))
        engine.shutdown()
        return results

    def note(update):
        taken.append((report := apply(update)).bytes_sent / max(report.bytes, 1))
        return report

    wanted = [load("--model", folder) for folder in folders[1:]]
    taken, apply = [], UpdatePlan.apply
    with mock.patch.object(UpdatePlan, "apply", note):
        backend = "--weight-transfer-config", json.dumps({"backend": "ckptd"})
        return wanted, load("--model", folders[0], *backend, then=follow), taken


def from_ckptd(size, folder, environment=ENVIRONMENT, **options):
    words = "--model", os.path.abspath(folder), "--load-format", "ckptd"
    extra = "--model-loader-extra-config", json.dumps(options)
    return on_ranks(size, load, *words, *extra, environment=environment)


@pytest.fixture
def model():
    config = LlamaConfig(
        hidden_size=128,
        intermediate_size=256,
        num_attention_heads=2,
        num_hidden_layers=2,
        vocab_size=512,
    )
    made = LlamaForCausalLM(config).bfloat16()
    made.save_pretrained("whole")
    return made


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.usefixtures("model")
def test_each_rank_gets_what_it_would_from_files(url, size):
    ckpt("push", "whole", url)
    ckpt("pull", url, "bare", "--no-tensors")
    wanted = on_ranks(size, load, "--model", os.path.abspath("whole"), environment=ENVIRONMENT)
    assert "lm_head.weight" in wanted[0]
    assert_same(from_ckptd(size, "bare", url=url), wanted)
    if size == 1:
        reloading = ENVIRONMENT | {"THEN_SAVE_AND_RELOAD": url}
        assert_same(from_ckptd(size, "bare", reloading, url=url), wanted)


@pytest.mark.parametrize(
    ("size", "experts"),
    [(8, None), (2, "--enable-expert-parallel"), (2, "--no-enable-expert-parallel")],
)
def test_the_ranks_together_receive_the_model_once(size, experts):
    shape = {"hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 8}
    shape |= {"intermediate_size": 1024, "num_hidden_layers": 2, "vocab_size": 1000}
    made = (
        Qwen3MoeForCausalLM(Qwen3MoeConfig(**shape, num_experts=8, num_experts_per_tok=2))
        if experts
        else LlamaForCausalLM(LlamaConfig(**shape))
    ).bfloat16()
    made.save_pretrained("whole")
    with Watched() as server:
        url = f"{server.url}/model"
        ckpt("push", "whole", url, "--compression", "off")
        files = ["--model", os.path.abspath("whole"), *filter(None, [experts])]
        ours = [
            *files,
            "--load-format",
            "ckptd",
            "--model-loader-extra-config",
            json.dumps({"url": url}),
        ]
        for wanted, got in on_ranks(size, load_in_turn, files, ours, environment=ENVIRONMENT):
            assert "lm_head.weight" in wanted
            assert_same(got, wanted)
        received = server.metric("link_bytes_total", operation="restore")
    share = received / sum(one.nbytes for one in made.state_dict().values())
    print(f"{size} ranks received {share:.3f} of the model")
    assert 0.5 < share <= 1.1


@pytest.mark.parametrize(("size", "dtype"), [(1, "bfloat16"), (2, "bfloat16"), (1, "float32")])
def test_an_update_gives_what_a_load_would(url, model, size, dtype):
    values = {name: one.float() for name, one in model.state_dict().items()}
    folders = [os.path.abspath(f"step{step}") for step in range(4)]
    with ckptd.open(url, deltas=True) as run:
        for step, folder in enumerate(folders):
            values = {name: one + torch.randn_like(one) * 2e-5 for name, one in values.items()}
            run.save({name: one.to(getattr(torch, dtype)) for name, one in values.items()}, step)
            model.load_state_dict(values)
            model.save_pretrained(folder)
    for wanted, got, taken in on_ranks(
        size, load_and_follow, url, folders, environment=ENVIRONMENT
    ):
        assert_same(got, wanted)
        assert len(taken) == 3
        assert max(taken[1:]) < 0.4


def test_a_training_checkpoint_needs_select_and_all_its_weights(url, model):
    weights = model.state_dict()
    with ckptd.open(url) as run:
        run.save({"model": weights, "optimizer": {"moment": torch.ones(3)}}, 1)
        run.save({"model": {k: v for k, v in weights.items() if k != "model.norm.weight"}}, 2)
    [got] = from_ckptd(1, "whole", url=f"{url}@1", select="model")
    assert_same(got["lm_head.weight"], weights["lm_head.weight"])
    assert 'one of "model", "optimizer"' in from_ckptd(1, "whole", url=f"{url}@1")[0]
    assert "model.norm.weight" in from_ckptd(1, "whole", url=url, select="model")[0]
    assert "--model-loader-extra-config" in from_ckptd(1, "whole")[0]


def test_tensors_that_torchao_has_flattened_are_refused(url, model):
    with ckptd.open(url) as run:
        run.save(model.state_dict(), 1)
    words = "--model", os.path.abspath("whole"), "--load-format", "ckptd"
    extra = "--model-loader-extra-config", json.dumps({"url": url})
    flattened = "--safetensors-load-strategy", "torchao"
    [refusal] = on_ranks(1, load, *words, *extra, *flattened, environment=ENVIRONMENT)
    assert f"ckpt pull {url}@1 DIR" in refusal
