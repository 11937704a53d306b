"""Trainer, PEFT and Accelerate, on a tiny GPT-2 with random weights."""

import pytest
import torch
import torch.nn.functional as F
from support.recording import record
from support.training import data, fingerprint, mlp, seed
from torch.utils.data import DataLoader, TensorDataset

NEEDS = ("transformers", "peft", "accelerate", "tensorboard")


def with_trainer(lora=False, **arguments):
    import peft
    import transformers

    seed()
    config = transformers.GPT2Config(vocab_size=50, n_positions=16, n_embd=16, n_layer=2, n_head=2)
    model = transformers.GPT2LMHeadModel(config)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    rows = []
    for number, tokens in enumerate(torch.randint(1, 50, (96, 12))):
        rows.append({"input_ids": tokens, "labels": tokens.where(torch.arange(12) < 4 + number % 8, -100)})
    settings = {"max_steps": 6, "logging_steps": 1, "eval_strategy": "steps", "eval_steps": 3, "save_strategy": "no"}
    settings |= {"per_device_train_batch_size": 4, "use_cpu": True, "report_to": "tensorboard", "disable_tqdm": True}
    trainer = transformers.Trainer(
        model, transformers.TrainingArguments("out", **settings | arguments), train_dataset=rows, eval_dataset=rows[:16]
    )
    trainer.train()
    history = trainer.state.log_history
    logged = {name: [entry[name] for entry in history if name in entry] for name in ("loss", "grad_norm", "eval_loss")}
    return logged, fingerprint(model)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"gradient_accumulation_steps": 3},
        {"gradient_checkpointing": True, "bf16": True},
        {"lora": True, "gradient_accumulation_steps": 2},
        {"lora": True, "gradient_checkpointing": True, "eval_on_start": True, "warmup_steps": 3},
    ],
    ids=lambda arguments: ", ".join(arguments) or "plain",
)
def test_trainer(arguments):
    plain = with_trainer(**arguments)
    watched = record(lambda: with_trainer(**arguments))
    assert watched.result == plain
    logged, steps = plain[0], watched.steps()
    assert steps["loss"].tolist() == pytest.approx(logged["loss"], rel=1e-4)
    assert steps["grad_norm"].tolist() == pytest.approx(logged["grad_norm"], rel=1e-4)
    assert steps["batches"].tolist() == [arguments.get("gradient_accumulation_steps", 1)] * 6
    evaluations = watched.steps("eval").groupby("train_step")["loss"].mean()
    assert evaluations.tolist() == pytest.approx(logged["eval_loss"], rel=1e-4)
    assert set(watched.run.steps()["mode"]) == {"train", "eval"}
    assert watched.run.findings == []

    assert watched.run.scalars("loss")[["step", "value"]].values.tolist() == [
        list(p) for p in enumerate(logged["loss"])
    ]
    assert watched.run.scalars("eval_loss")["value"].tolist() == logged["eval_loss"]
    assert not len(watched.run.scalars("train/*")), "the same metrics were taken from TensorBoard again"
    assert all("lora" in name for name in watched.stats("gradient").index) == ("lora" in arguments)
    assert len(watched.stats("activation", 2)) > 10


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_accelerate(precision):
    import accelerate

    def train():
        accelerate.state.AcceleratorState._reset_state(True)
        accelerator = accelerate.Accelerator(cpu=True, mixed_precision=precision, gradient_accumulation_steps=2)
        feed, model = DataLoader(TensorDataset(*data(128)), 16, shuffle=True), mlp()
        model, optimizer, feed = accelerator.prepare(model, torch.optim.Adam(model.parameters()), feed)
        losses = []
        for _ in range(2):
            for inputs, labels in feed:
                with accelerator.accumulate(model):
                    loss = F.cross_entropy(model(inputs), labels)
                    accelerator.backward(loss)
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), 1.0)
                    optimizer.step()
                    optimizer.zero_grad()
                losses.append(loss.item())
            with torch.no_grad():
                for inputs, labels in feed:
                    last = F.cross_entropy(model(inputs), labels).item()
            accelerator.log({"validation": {"last": last}, "note": "text"})
        return losses, last, fingerprint(model)

    watched = record(train)
    assert watched.result == train()
    assert watched.steps()["loss"].tolist() == pytest.approx(
        torch.tensor(watched.result[0]).view(8, 2).mean(1).tolist()
    )
    assert watched.steps("eval")["train_step"].tolist() == [4] * 8 + [8] * 8
    assert watched.run.scalars("validation/last").iloc[-1][["step", "value"]].tolist() == [7, watched.result[1]]
    assert watched.run.findings == [] and "data wait" in watched.worker.observed
