"""Run under torchrun on 2 ranks: each trainer with attach, and Lightning with the optimizer too."""

import os
import pickle
import sys
import warnings

import lightning
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.plugins import MixedPrecision
from torch.nn.utils import clip_grad_norm_
from torch.utils.data import DataLoader

from support.attached import DECAY, RATE, Model, Simulation, adamw, batch
from support.reference import assert_same_on_all_ranks
from torch_adasum import DistributedOptimizer, attach

RANK, FOLDER, CLIP = int(os.environ["RANK"]), sys.argv[1], 0.5
warnings.filterwarnings("error", "adasum")


def simulate(simulation, steps, accumulate=1):
    def loss_of(model, position, step):
        first = step * accumulate
        return sum(model(batch(position, first + i)) for i in range(accumulate)) / accumulate

    for step in steps:
        simulation.reduce(lambda model, position, step=step: loss_of(model, position, step))
        clip_grad_norm_(simulation.model.parameters(), CLIP)
        simulation.step()
    return simulation


def with_accelerate(scaled):
    accelerator = Accelerator(cpu=True)
    model = Model(torch.float32)
    model, optimizer = accelerator.prepare(model, adamw(model.parameters()))
    scaler = torch.amp.GradScaler("cpu", init_scale=4, enabled=scaled)
    if scaled:  # as Accelerate does on a GPU
        optimizer = AcceleratedOptimizer(optimizer.optimizer, scaler=scaler)
    attachment = attach(model, optimizer)
    for step in range(3):
        optimizer.zero_grad()
        accelerator.backward(scaler.scale(model(batch(RANK, step, torch.float32))))
        optimizer.step()
    simulation = Simulation(2, Model(torch.float32)).train(range(3), torch.float32)
    simulation.check(model.parameters(), attachment, 1e-5)


class ForTrainer(Model):
    def forward(self, number):
        return {"loss": super().forward(batch(RANK, number.item()))}


def hugging_face_trainer(steps):
    arguments = transformers.TrainingArguments(
        FOLDER,
        use_cpu=True,
        max_steps=steps,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        lr_scheduler_type="constant",
        max_grad_norm=CLIP,
        logging_steps=1,
        save_steps=2,
        report_to=[],
        disable_tqdm=True,
    )

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    settings = torch.optim.AdamW, {"lr": RATE, "weight_decay": DECAY}
    arguments.weight_decay = DECAY
    data = [{"number": index // 2} for index in range(32)]
    trainer = InOrder(
        ForTrainer(), arguments, train_dataset=data, optimizer_cls_and_kwargs=settings
    )
    trainer.get_decay_parameter_names = lambda model: [name for name, _ in model.named_parameters()]
    return trainer


def with_hugging_face():
    trainer = hugging_face_trainer(steps=3)
    attachment = attach(trainer)
    trainer.train()
    simulation = simulate(Simulation(2), range(3), accumulate=2)
    simulation.check(trainer.model.parameters(), attachment)
    assert {each["learning_rate"] for each in trainer.state.log_history[:-1]} == {RATE}
    stored = torch.load(f"{FOLDER}/checkpoint-2/optimizer.pt")
    assert {(each["lr"], each["betas"]) for each in stored["param_groups"]} == {
        (RATE, (0.9, 0.999))
    }

    resumed = hugging_face_trainer(steps=3)
    resumed_attachment = attach(resumed)
    resumed.train(resume_from_checkpoint=f"{FOLDER}/checkpoint-2")
    simulation.check(resumed.model.parameters(), resumed_attachment)

    trainer.train()
    simulate(simulation, range(3), accumulate=2).check(trainer.model.parameters(), attachment)


class ForLightning(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Model()

    def training_step(self, _):
        assert self.optimizers().param_groups[0]["lr"] == RATE
        self.batches += 1
        return self.model(batch(RANK, self.batches - 1))

    def on_train_start(self):
        self.batches = 2 * self.global_step

    def configure_optimizers(self):
        return adamw(self.parameters())


def lightning_trainer():
    return lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        precision="64-true",
        max_epochs=1,
        accumulate_grad_batches=2,
        gradient_clip_val=CLIP,
        log_every_n_steps=1,
        logger=lightning.pytorch.loggers.CSVLogger(FOLDER),
        callbacks=[LearningRateMonitor("step")],
        enable_checkpointing=False,
        enable_progress_bar=False,
    )


def with_lightning():
    trainer, model, data = lightning_trainer(), ForLightning(), DataLoader(range(8))
    attachment = attach(trainer)
    # As ddp_spawn does.
    attachment, trainer.callbacks[-1] = pickle.loads(
        pickle.dumps((attachment, trainer.callbacks[-1]))
    )
    trainer.fit(model, data)
    simulation = simulate(Simulation(2), range(2), accumulate=2)
    simulation.check(model.parameters(), attachment)
    assert set(trainer.callbacks[0].lrs["lr-AdamW"]) == {RATE}
    trainer.save_checkpoint(f"{FOLDER}/lightning.ckpt")

    # The same trainer again, with a new wrapper and optimizer, which it loads.
    trainer.fit_loop.max_epochs = 2
    model = ForLightning()
    trainer.fit(model, data, ckpt_path=f"{FOLDER}/lightning.ckpt")
    simulate(simulation, [2, 3], accumulate=2).check(model.parameters(), attachment)


class WithBackbone(ForLightning):
    def __init__(self):
        super().__init__()
        self.backbone = self.model.up

    def configure_optimizers(self):
        return adamw([each for each in self.parameters() if each.requires_grad])


def lightning_thaws_a_backbone():
    trainer, model = lightning_trainer(), WithBackbone()
    trainer.fit_loop.max_epochs = 2
    trainer.callbacks = [lightning.pytorch.callbacks.BackboneFinetuning(1)]
    attach(trainer)
    trainer.fit(model, DataLoader(range(8)))
    assert not model.backbone.weight.equal(Model().up.weight)
    assert_same_on_all_ranks(*model.parameters())


class WithOptimizer(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(2))

    def training_step(self, _):
        return -self.weight @ torch.tensor([3.0, 4.0])

    def configure_optimizers(self):
        plain = torch.optim.SGD(self.parameters(), lr=1)
        return DistributedOptimizer(plain, process_group=dist.new_group(backend="adasum"))


def lightning_clips_for_the_optimizer(precision, scaler=None):
    model = WithOptimizer()
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy=lightning.pytorch.strategies.SingleDeviceStrategy(),
        plugins=MixedPrecision(precision, "cpu", scaler),
        max_steps=1,
        gradient_clip_val=CLIP,
        barebones=True,
    )
    trainer.fit(model, DataLoader(range(2)))
    assert model.weight.tolist() == pytest.approx([0.3, 0.4])


def lightnings_ddp_is_refused_by_the_optimizer():
    model = WithOptimizer()
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", barebones=True)
    with pytest.raises(ValueError, match=r"also in DistributedDataParallel.*attach"):
        trainer.fit(model, DataLoader(range(2)))
    assert model.weight.tolist() == [0, 0]


with_accelerate(scaled=False)
assert dist.get_backend() == "gloo"
with_accelerate(scaled=True)
with_hugging_face()
with_lightning()
lightning_thaws_a_backbone()
lightning_clips_for_the_optimizer("bf16-mixed")
lightning_clips_for_the_optimizer("16-mixed", torch.amp.GradScaler("cpu", init_scale=4))
lightnings_ddp_is_refused_by_the_optimizer()
dist.barrier()
dist.destroy_process_group()
dist.init_process_group("adasum")  # as the manual has it, for the Trainer's own calls
with_hugging_face()
assert dist.get_backend() == "adasum"
print("all trainers agree")
