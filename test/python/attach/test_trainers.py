import re
from pathlib import Path

import pytest

from support.launch import torchrun

TRAINERS = ["lightning", "transformers.trainer"]


def run_job(name, folder, ranks, *arguments):
    """One job has many cases, since importing the trainers takes longer than training."""
    job = Path(__file__).with_name(name)
    return torchrun(folder, ranks, job, folder, *arguments, imports=TRAINERS).stdout


def test_accelerate_hugging_face_and_lightning(tmp_path):
    assert run_job("trainer_jobs.py", tmp_path, 2).count("all trainers agree") == 2


def test_trainers_follow_the_clock_and_resume_on_other_ranks(tmp_path):
    for ranks, part in (2, "first"), (3, "second"):
        output = run_job("trainer_clock_jobs.py", tmp_path, ranks, part)
        assert output.count("all counts agree") == ranks


@pytest.mark.long
def test_the_example_fine_tunes(tmp_path):
    import transformers

    # The tests have no network, so a small new encoder takes the pretrained one's place.
    example = Path(__file__).parents[3] / "examples" / "with_trainer.py"
    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        *sorted(set(re.findall("[a-z]+", example.read_text()))),
    ]
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(tmp_path)
    transformers.set_seed(0)
    sizes = {"hidden_size": 384, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.BertConfig(vocab_size=len(words), initializer_range=0.1, **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path)

    options = ["--model", tmp_path, "--lora", "--gradient-checkpointing"]
    output = torchrun(tmp_path, 2, example, *options).stdout
    figures = dict(re.findall(r"^(loss|stretch) (\S+)$", output, re.MULTILINE))
    assert float(figures["loss"]) < 0.3  # it starts near 0.7
    assert float(figures["stretch"]) > 1
