import re
from pathlib import Path

from launch import torchrun


def test_accelerate_hugging_face_and_lightning(tmp_path):
    # One job for all, since importing them takes longer than training.
    result = torchrun(tmp_path, 2, Path(__file__).with_name("trainer_jobs.py"), tmp_path)
    assert result.stdout.count("all trainers agree") == 2


def test_the_example_fine_tunes(tmp_path):
    import transformers

    # The tests have no network, so a small new encoder takes the pretrained one's place.
    example = Path(__file__).parents[2] / "examples" / "with_trainer.py"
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
