"""Fine-tunes a pretrained encoder with Hugging Face's Trainer, to tell two kinds of text apart.

torchrun --standalone --nproc-per-node 2 examples/with_trainer.py --lora --gradient-checkpointing
"""

import argparse
import random
import tempfile

import torch
import transformers

import torch_adasum as adasum

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--lora", action="store_true", help="train low-rank adapters, with PEFT")
parser.add_argument("--gradient-checkpointing", action="store_true")
options = parser.parse_args()

transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
model = transformers.AutoModelForSequenceClassification.from_pretrained(options.model)
if options.lora:
    import peft

    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS"))

TOPICS = [
    "rain wind cloud storm frost thunder fog snow",
    "bread soup onion butter rice oven salt pie",
]
texts = [" ".join(random.sample(TOPICS[number % 2].split(), 2)) for number in range(192)]
samples = [{**tokenizer(text), "label": number % 2} for number, text in enumerate(texts)]

with tempfile.TemporaryDirectory() as folder:
    arguments = transformers.TrainingArguments(
        folder,
        learning_rate=2e-3 if options.lora else 2e-4,  # what works on one rank
        num_train_epochs=3,
        warmup_steps=5,
        gradient_checkpointing=options.gradient_checkpointing,
        average_tokens_across_devices=False,  # it would multiply a classifier's loss by the ranks
        ddp_find_unused_parameters=False,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
    )
    trainer = transformers.Trainer(
        model, arguments, train_dataset=samples[32:], processing_class=tokenizer
    )
    attachment = adasum.attach(trainer)
    trainer.train()
    loss = trainer.evaluate(samples[:32])["eval_loss"]

if trainer.is_world_process_zero():
    print(f"\nloss {loss:.3f}")
    print(f"stretch {attachment.stats()['adasum/stretch']:.2f}")
