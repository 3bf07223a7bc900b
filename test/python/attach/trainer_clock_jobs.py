"""Run under torchrun: the trainers count by the clock, and resume on any number of ranks.

Arguments: a folder, and "first" for the job on 2 ranks or "second" for the one on 3.
"""

import json
import os
import sys
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.optim.lr_scheduler import LambdaLR, LinearLR
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from transformers.distributed import DistributedConfig

from support.attached import DECAY, RATE, Model, adamw, batch
from support.clocked import ClockedRun
from support.reference import bits
from torch_adasum import attach

RANK, SIZE, FOLDER = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), Path(sys.argv[1])
SAMPLES, WINDOW, EPOCHS, EVERY, CLIP = 24, 2, 2, 4, 0.5


def expected_run(tuned_for, keep, size=SIZE):
    """With a linear decay of the rate, over data that is in order."""
    expected, total = ClockedRun(size, tuned_for=tuned_for, keep=keep), total_for(tuned_for)
    while expected.progress < total:
        first = len(expected.advances) * WINDOW

        def loss_of(model, rank, first=first):
            numbers = [((first + i) * size + rank) % SAMPLES for i in range(WINDOW)]
            return sum(model(batch(0, each)) for each in numbers) / WINDOW

        expected.take_step(loss_of, RATE * (1 - int(expected.progress) / total), CLIP)
    return expected


def total_for(ranks):
    return EPOCHS * SAMPLES // WINDOW // ranks


def same_weights(one, other):
    return [*map(bits, one.parameters())] == [*map(bits, other.parameters())]


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def with_accelerate():
    accelerator, model = Accelerator(cpu=True), Model()
    optimizer = adamw(model.parameters())
    prepared = accelerator.prepare(model, optimizer, LambdaLR(optimizer, lambda step: 1 - step / 8))
    model, optimizer, scheduler = prepared
    attachment = attach(model, optimizer, keep="loss")
    scheduler = attachment.follow(scheduler)
    for _ in attachment.steps(8):
        optimizer.zero_grad()
        accelerator.backward(model(batch(RANK, attachment.steps_taken)))
        optimizer.step()
        scheduler.step()
    ClockedRun(SIZE).run(8, lambda step: RATE * (1 - step / 8)).check(
        model.parameters(), attachment
    )


class ForTrainer(Model):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, number, labels=None):
        self.seen += [number.item()] * self.training
        loss = super().forward(batch(0, number.item()))
        return {"loss": loss - loss.item() + 1}  # so that the right mean is known


class Events(transformers.TrainerCallback):
    def __init__(self):
        self.steps, self.epochs, self.rates = [], [], []

    def on_step_end(self, args, state, control, **_):
        self.steps.append(state.global_step)

    def on_epoch_end(self, args, state, control, **_):
        self.epochs.append(int(state.epoch))

    def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
        self.rates.append(optimizer.param_groups[0]["lr"])


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)

    def get_decay_parameter_names(self, model):
        return [name for name, _ in model.named_parameters()]


def hugging_face(name, resume=None, settings=None, model=None, kind=list, **arguments):
    settings = {"num_train_epochs": EPOCHS, "save_steps": EVERY, **(settings or {})}
    given = transformers.TrainingArguments(
        str(FOLDER / name),
        use_cpu=True,
        per_device_train_batch_size=1,
        per_device_eval_batch_size=1,
        gradient_accumulation_steps=WINDOW,
        weight_decay=DECAY,
        max_grad_norm=CLIP,
        logging_steps=EVERY,
        eval_strategy="epoch",
        prediction_loss_only=True,
        report_to=[],
        disable_tqdm=True,
        **settings,
    )
    data = [{"number": each, "labels": 0} for each in range(SAMPLES)]
    trainer = InOrder(
        model or ForTrainer(),
        given,
        train_dataset=kind(data),
        eval_dataset=data[:SIZE],
        optimizer_cls_and_kwargs=(torch.optim.AdamW, {"lr": RATE}),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(events := Events())
    attachment = attach(trainer, **arguments) if arguments else None
    trainer.train(resume and str(FOLDER / resume))
    dist.barrier()
    return trainer, attachment, events


def saved_steps(name):
    return sorted(
        int(each.stem.rpartition("-")[2]) for each in (FOLDER / name).glob("checkpoint-*")
    )


def hugging_face_counts_by_the_clock(tuned_for, keep):
    name, total = f"face-{tuned_for}-{keep}", total_for(tuned_for)
    trainer, attachment, events = hugging_face(name, tuned_for=tuned_for, keep=keep)
    expected_run(tuned_for, keep).check(trainer.model.parameters(), attachment)
    assert {*events.steps} - {0} == {*range(1, total + 1)}
    assert events.epochs == [1, 2]
    history = trainer.state.log_history
    assert sum("eval_loss" in each for each in history) == EPOCHS
    losses = [each["loss"] for each in history if "loss" in each]
    assert len(losses) == total // EVERY
    assert [(step - 1) // EVERY <= i + 1 for i, step in enumerate(saved_steps(name))].count(
        False
    ) == 0
    assert history[-1]["train_loss"] == pytest.approx(1)
    assert losses == pytest.approx([1] * len(losses))

    resume = f"{name}/checkpoint-{saved_steps(name)[0]}"
    resumed, _, _ = hugging_face("again", resume, tuned_for=tuned_for, keep=keep)
    assert same_weights(resumed.model, trainer.model)


def hugging_face_ends_the_epochs_of_a_stream():
    settings = {"max_steps": 30, "save_strategy": "epoch"}
    hugging_face("face-stream", settings=settings, kind=Stream, keep="loss")
    assert [step // 12 for step in saved_steps("face-stream")] == [1, 2, 2]


def hugging_face_trains_again_with_the_users_scheduler():
    trainer, _, events = hugging_face("twice", settings={"save_strategy": "no"}, keep="samples")
    trainer._created_lr_scheduler, events.rates = False, []
    trainer.optimizer.param_groups[0]["lr"] = RATE
    trainer.lr_scheduler = torch.optim.lr_scheduler.ExponentialLR(trainer.optimizer, 0.9)
    for _ in range(2):
        trainer.train()
    assert events.rates == pytest.approx([RATE * 0.9**step for step in range(0, 48, 2)])


def hugging_face_resumes_on_more_ranks():
    first = saved_steps("face-1-loss")[0]
    state = json.loads((FOLDER / f"face-1-loss/checkpoint-{first}/trainer_state.json").read_text())
    taken = state["stateful_callbacks"]["adasum"]["clock"]["steps_taken"]
    trainer, attachment, events = hugging_face(
        "more", f"face-1-loss/checkpoint-{first}", keep="loss"
    )
    assert (events.steps[0], events.steps[-1], attachment.progress) == (first + 1, 24, 24)
    assert events.rates[0] == pytest.approx(RATE * (1 - first / 24))
    assert trainer.model.seen[0] == taken * WINDOW * 2 // 3 * 3 + RANK

    # Two thirds of a run of 12 steps are done, with attach or without it.
    for source in ("face-released", "face-plain"):
        for settings in ({}, {"max_steps": 8}):
            name = f"{source}-{len(settings)}"
            trainer, _, events = hugging_face(name, f"{source}/checkpoint-9", settings, keep=None)
            assert events.rates == pytest.approx([RATE / 4, RATE / 8])
            assert trainer.model.seen[0] == 12 + RANK
            assert saved_steps(name) == [12]
    _, _, events = hugging_face("own", "face-plain/checkpoint-9", {"max_steps": 12}, keep=None)
    assert events.rates == pytest.approx([RATE * left / 12 for left in (3, 2, 1)])
    _, _, events = hugging_face("kept", "face-plain/checkpoint-9", keep="samples")
    assert events.rates == pytest.approx([RATE / 4, RATE / 8])
    with pytest.raises(
        ValueError, match=r"at step 9 of 12, so a run of 5 steps.*max_steps=12, or 8"
    ):
        hugging_face("short", "face-plain/checkpoint-9", {"max_steps": 5}, keep=None)


class ForLightning(lightning.LightningModule):
    def __init__(self, sharded):
        super().__init__()
        self.model, self.sharded = Model(), sharded
        self.seen, self.rates, self.validated, self.steps = [], [], [], []

    def configure_model(self):
        if self.sharded and not isinstance(self.model, FSDPModule):
            fully_shard(self.model, mesh=self.device_mesh["data_parallel"])

    def configure_gradient_clipping(self, *_, **__):
        torch.nn.utils.clip_grad_norm_(self.parameters(), CLIP)

    def training_step(self, number, index):
        if self.sharded:  # as Lightning does only for DDP
            self.model.set_requires_gradient_sync(index % WINDOW == WINDOW - 1)
        self.seen.append(number.item())
        self.rates.append(self.optimizers().param_groups[0]["lr"])
        self.log("loss", loss := self.model(batch(0, number.item())), batch_size=1)
        return loss

    def on_train_batch_end(self, outputs, *_):
        assert outputs["loss"] > 0
        self.steps.append(self.global_step)

    def validation_step(self, _):
        self.validated.append(self.global_step)

    def configure_optimizers(self):
        optimizer = adamw(self.parameters())
        total = self.trainer.estimated_stepping_batches
        decay = LinearLR(optimizer, 1, 0, total if total > 0 else 100)
        return [optimizer], [{"scheduler": decay, "interval": "step"}]


def fit(name, resume=None, sharded=False, every=EVERY, data=None, **arguments):
    saver = ModelCheckpoint(
        FOLDER / name,
        "checkpoint-{step}",
        save_top_k=-1,
        every_n_train_steps=every,
        auto_insert_metric_name=False,
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=SIZE,
        strategy=ModelParallelStrategy(SIZE, 1) if sharded else "ddp",
        precision="32-true" if sharded else "64-true",
        max_epochs=EPOCHS,
        accumulate_grad_batches=WINDOW,
        num_sanity_val_steps=0,
        log_every_n_steps=1,
        logger=lightning.pytorch.loggers.CSVLogger(FOLDER / name),
        callbacks=[saver],
        enable_model_summary=False,
    )
    attachment, module = attach(trainer, **arguments), ForLightning(sharded)
    if data is None:
        sampler = DistributedSampler(range(SAMPLES), SIZE, RANK, False)
        data = DataLoader(range(SAMPLES), sampler=sampler)
    trainer.fit(module, data, DataLoader(range(SIZE)), ckpt_path=resume and FOLDER / resume)
    dist.barrier()
    return module, attachment


def lightning_counts_by_the_clock(tuned_for, keep, sharded=False):
    name, total = f"light-{tuned_for}-{keep}" + "-sharded" * sharded, total_for(tuned_for)
    module, attachment = fit(name, sharded=sharded, tuned_for=tuned_for, keep=keep)
    expected_run(tuned_for, keep).check(module.parameters(), attachment)
    assert module.validated == [total // 2, total]
    assert {*module.steps} - {0} == {*range(1, total + 1)}
    assert saved_steps(name) == [*range(EVERY, total + 1, EVERY)]
    if sharded:  # that moves the model
        module.trainer.validate(module, DataLoader(range(SIZE)), verbose=False)
    else:
        for step in saved_steps(name)[:-1][:3]:
            resumed, _ = fit(
                "again", f"{name}/checkpoint-{step}.ckpt", tuned_for=tuned_for, keep=keep
            )
            assert same_weights(resumed, module), step


def lightning_resumes_in_a_stream():
    data = DataLoader(Stream(range(RANK, SAMPLES, SIZE)))
    module, _ = fit("light-stream", every=1, data=data, keep="loss")
    for step in range(18, 24):
        resumed, _ = fit("again", f"light-stream/checkpoint-{step}.ckpt", data=data, keep="loss")
        assert resumed.validated == [24], step
        assert same_weights(resumed, module), step


def lightning_resumes_on_more_ranks():
    clock = torch.load(FOLDER / "light-1-loss/checkpoint-4.ckpt")["adasum"]["clock"]
    module, _ = fit("more", "light-1-loss/checkpoint-4.ckpt", keep="loss")
    assert module.rates[0] == pytest.approx(RATE * (1 - int(clock["progress"]) / 24))
    assert module.seen[0] == clock["steps_taken"] * WINDOW * 2 // 3 * 3 + RANK
    assert module.validated == [12, 24]

    for keep in (None, "samples"):  # three quarters of a run of 12 steps are done
        module, _ = fit(f"light-{keep}", "light-released/checkpoint-9.ckpt", keep=keep)
        assert module.rates[::WINDOW] == pytest.approx([RATE * 3 / 12, RATE * 2 / 12])
        assert module.seen == [*range(12 + RANK, SAMPLES, 3)]


def lightning_refuses_manual_optimization():
    trainer, module = lightning.Trainer(accelerator="cpu", barebones=True), ForLightning(False)
    module.automatic_optimization = False
    attach(trainer, keep="loss")
    with pytest.raises(TypeError, match="manual optimization"):
        trainer.fit(module, DataLoader(range(2)))


if sys.argv[2] == "first":
    with_accelerate()
    hugging_face_trains_again_with_the_users_scheduler()
    for case in (1, "loss"), (1, "samples"), (2, "loss"), (3, "loss"):
        hugging_face_counts_by_the_clock(*case)
        lightning_counts_by_the_clock(*case)
    lightning_counts_by_the_clock(1, "loss", sharded=True)
    sharded = fully_shard(ForTrainer())
    sharded.is_distributed_loading_by_transformers = True  # Accelerate shards only on a GPU
    sharded.config = transformers.PreTrainedConfig()
    sharded.config.distributed_config = DistributedConfig(fsdp_size=SIZE)
    trainer, attachment, _ = hugging_face(
        "sharded", None, {"save_strategy": "no"}, sharded, keep="loss"
    )
    expected_run(1, "loss").check(trainer.model.parameters(), attachment)
    hugging_face("face-released", settings={"save_steps": 9}, keep=None)
    hugging_face("face-plain", settings={"save_steps": 9})
    fit("light-released", every=9)
    hugging_face_ends_the_epochs_of_a_stream()
    lightning_resumes_in_a_stream()
    lightning_refuses_manual_optimization()
else:
    hugging_face_resumes_on_more_ranks()
    lightning_resumes_on_more_ranks()
print("all counts agree")
