"""DeepSpeed as Trainer and Accelerate set it up."""

import functools
import os

import pytest
import torch
import torch.distributed as dist
from under_deepspeed import (
    Model,
    config_of,
    distance,
    in_groups,
    library,
    tokens_of,
    train_alone,
    weights_of,
)

import rankone
from optim_cases import assert_equal, rules

MUON_ADAMW = functools.partial(rankone.MuonAdamW, lr=0.003, ns_dtype=torch.float32)
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


def leaving_no_state(function, *arguments):
    from accelerate import state
    from transformers.integrations import deepspeed

    library()
    environment = dict(os.environ)
    try:
        return function(*arguments)
    finally:
        state.AcceleratorState._reset_state(reset_partial_state=True)
        deepspeed.unset_hf_deepspeed_config()
        os.environ.clear()
        os.environ.update(environment)


def accelerated(config):
    import accelerate

    plugin = accelerate.DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False)
    accelerator, model = accelerate.Accelerator(deepspeed_plugin=plugin), Model()
    engine, optimizer = accelerator.prepare(model, MUON_ADAMW(in_groups(model)))
    assert isinstance(engine, library().DeepSpeedEngine)
    for step in range(3):
        accelerator.backward(engine(tokens_of(step).chunk(dist.get_world_size())[dist.get_rank()]))
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(model)


def check_accelerate(stage, zero):
    ours = accelerated(config_of(stage, zero, gradient_accumulation_steps=1))
    return distance(ours, train_alone(MUON_ADAMW, range(3)))


@pytest.mark.parametrize(("stage", "zero"), [(1, {}), (2, OFFLOAD), (3, {})])
def test_accelerate(world, stage, zero):
    assert max(world(2).run(leaving_no_state, check_accelerate, stage, zero)) <= 1e-4


def check_stand_in_is_refused():
    class DeepSpeedCPUAdam(torch.optim.AdamW):  # The real one takes minutes to compile.
        __module__ = "deepspeed.ops.adam.cpu_adam"

        def __init__(self, groups, adamw_mode=True, **settings):
            super().__init__(groups, **settings)

    config = config_of(2, OFFLOAD, gradient_accumulation_steps=1)
    del config["zero_force_ds_cpu_optimizer"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library().ops.adam, "DeepSpeedCPUAdam", DeepSpeedCPUAdam)
        with pytest.raises(ValueError, match='Set "zero_force_ds_cpu_optimizer": false'):
            accelerated(config)


def test_accelerate_cannot_quietly_put_adam_in_our_place(world):
    world(2).run(leaving_no_state, check_stand_in_is_refused)


def trainer_run(stage, folder, checkpoint=None):
    import transformers

    config = config_of(stage or 0, gradient_accumulation_steps=1, gradient_clipping=1.0)
    config["train_micro_batch_size_per_gpu"] = "auto"
    del config["zero_allow_untested_optimizer"]
    arguments = transformers.TrainingArguments(
        folder,
        deepspeed=config,
        max_steps=4,
        save_steps=2,
        warmup_steps=1,
        per_device_train_batch_size=4,
        weight_decay=0.1,
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    # At stage 3, the arguments make this happen under zero.Init.
    model = transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/start")
    rows = [{"input_ids": row, "labels": row} for row in torch.arange(70).unfold(0, 8, 2) % 40]
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=rows,
        optimizer_cls_and_kwargs=(rankone.MuonAdamW, {"lr": 0.003, "ns_dtype": torch.float32}),
    )
    trainer.train(checkpoint)
    assert trainer.deepspeed.zero_optimization_stage() == stage
    routed = rules(trainer.deepspeed.basic_optimizer)
    assert sorted(routed.values()) == ["adamw"] * 5 + ["muon"] * 7
    return weights_of(model)


def check_trainer(stage, folder):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 12, "intermediate_size": 19, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=40, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(f"{folder}/start")
    dist.barrier()
    # Without ZeRO, every rank steps whole weights as one process would.
    whole, unbroken = (leaving_no_state(trainer_run, each, folder) for each in (0, stage))
    assert_equal(leaving_no_state(trainer_run, stage, folder, f"{folder}/checkpoint-2"), unbroken)
    for ours, theirs, first in zip(unbroken, whole, model.parameters(), strict=True):
        assert 0 <= (ours - theirs).norm() < 1e-3 * (theirs - first).norm()


@pytest.mark.large
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_trainer(world, stage, tmp_path):
    world(2).run(check_trainer, stage, str(tmp_path))
