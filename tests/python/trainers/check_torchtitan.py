"""ckptd.torchtitan, with the real Trainer. ./dev test --full runs it in a venv of its own."""

from pathlib import Path

import torch
from safetensors.torch import load_file

import ckptd
from ckptd.__main__ import main
from support import assert_same, ckpt, on_ranks, steps


def _train(url, settings):
    from titan_job import train

    try:
        return train(url, **settings)
    except ckptd.Error as error:
        return str(error)


def train(ranks, url, **settings):
    """Returns rank 0's state at the start and at the end, and its next batch. Or its error."""
    return on_ranks(ranks, _train, url, settings)[0]


def test_a_killed_job_ends_as_if_it_had_run_through(url):
    wanted = train(2, None, ema=True, load_only=True)
    assert train(2, url, ema=True, kill=5) is None
    start, *end = train(2, url, ema=True, seed=1)
    assert start["step"] == 4
    assert_same(end, list(wanted[1:]))
    assert not Path("outputs/checkpoint").exists()


def test_two_ranks_resume_on_one_and_on_three(url):
    _, saved, _ = train(2, url, stop=4)
    for ranks in (1, 3):
        ckpt("cp", url, f"{url}-{ranks}")
        start, end, batch = train(ranks, f"{url}-{ranks}", seed=1)
        assert_same(start, saved | {"ntokens_seen": 4 * 96 // ranks})
        assert end["step"] == 6
        assert_same(batch, train(ranks, None, load_only=True)[2])


def test_the_place_in_the_data_stays_exact_while_its_shares_do(url):
    _, saved, batch = train(1, url, stop=2)
    start, _, next_batch = train(2, url, stop=2, degrees={"tensor_parallel_degree": 2})
    assert_same((start, next_batch), (saved, batch))


def test_pipeline_stages_resume_as_one_model(url):
    stages = {"pipeline_parallel_degree": 2, "num_pp_microbatches": 2}
    first, last = (one[1] for one in on_ranks(2, _train, url, {"stop": 2, "degrees": stages}))
    assert_same(train(2, url, stop=2, seed=1, degrees=stages)[0], first)
    start, *_ = train(1, url, stop=2, seed=1)
    for part in ("model", "optimizer"):
        assert_same(start[part], first[part] | last[part])


def test_the_last_save_may_be_files_too(url):
    _, end, _ = train(1, url, steps=2, last_save_in_hf=True)
    written = load_file(next(Path("outputs/checkpoint/step-2").glob("model*.safetensors")))
    assert_same(written["model.embed_tokens.weight"], end["model"]["tok_embeddings.weight"])
    assert steps(url) == [2]


def test_its_settings_say_what_is_saved_and_kept(url):
    settings = {"interval": 1, "keep_latest_k": 2, "keep": 2, "export_dtype": "bfloat16"}
    _, end, _ = train(1, url, **settings)
    assert steps(url) == [2, 5, 6]
    assert main(["export", url, "last.pt"]) == 0
    last = torch.load("last.pt")
    assert "optimizer" not in last
    assert_same(last["model"], {name: one.bfloat16() for name, one in end["model"].items()})

    assert train(1, url, **settings)[0]["step"] == 6
    assert "last_save_model_only" in train(1, url, steps=8)
    fork = {"steps": 2, "initial_load_path": url, "initial_load_model_only": False}
    assert "set initial_load_model_only" in train(1, f"{url}-fork", **fork)
    assert "would start over" in train(1, url, exclude_from_loading=["train_state"])
    assert "no metrics" in train(1, url, options={"keep_best": (1, "loss", "min")})
    assert "ckpt rewind" in train(1, url, load_step=2)
    assert train(1, url, load_step=2, load_only=True, stop=2)[0]["step"] == 2
    assert steps(url) == [2, 5, 6]


def test_a_new_run_starts_from_what_its_config_names(url):
    _, own, _ = train(1, None, stop=2, folder="own")
    assert_same(train(1, url, stop=4, seed=1, folder="own")[0], own)
    assert steps(url) == [4]

    saved = train(1, url, stop=4)[0]
    start, *_ = train(1, f"{url}-warm", stop=2, seed=1, ema=True, initial_load_path=url)
    assert start["step"] == 0
    assert_same(start["model"], saved["model"])
    assert_same(next(iter(start["ema"].values())), saved["model"]["tok_embeddings.weight"])

    fork = {"stop": 4, "initial_load_path": url, "initial_load_model_only": False}
    assert_same(train(1, f"{url}-fork", **fork)[0], saved)
    assert "exclude_from_loading" in train(1, f"{url}-fork", ema=True, **fork)
    assert train(1, f"{url}-fork", ema=True, exclude_from_loading=["ema"], **fork)[0]["step"] == 4


def test_a_seed_checkpoint_gives_its_weights(url):
    seeded, *_ = train(1, url, steps=0)
    start, *_ = train(2, url, stop=2, seed=1)
    assert_same(start["model"], seeded["model"])
    assert steps(url) == [0, 2]


def _without_a_hook(url):
    import titan_job

    del titan_job.OwnManager._save_last_step
    return _train(url, {})


def test_a_version_whose_hooks_have_moved_is_refused(url):
    assert "_save_last_step is gone" in on_ranks(1, _without_a_hook, url)[0]
