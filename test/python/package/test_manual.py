"""The code of the manual and of the docstrings runs, and its links lead somewhere."""

import contextlib
import doctest
import inspect
import os
import re
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.nn.parallel import DistributedDataParallel

import torch_adasum as adasum
from support.attached import Model, adamw, batch, train
from support.launch import running_lighthouse, script, torchrun
from support.reference import assert_same_on_all_ranks
from support.signals import store

ROOT = Path(__file__).parents[3]
PAGES = [
    *sorted(ROOT.glob("*.md")),
    *sorted(ROOT.glob("docs/**/*.md")),
    *ROOT.glob("test/*/README.md"),
]
SAMPLES = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text()))
}
DOCSTRINGS = {name: inspect.getdoc(getattr(adasum, name)) for name in adasum.__all__}
SAMPLES |= {
    name: "".join(each.source for each in doctest.DocTestParser().get_examples(text))
    for name, text in DOCSTRINGS.items()
}


@pytest.mark.parametrize("name", DOCSTRINGS)
def test_a_public_name_has_an_example_and_describes_its_arguments(name):
    assert SAMPLES[name]
    public = getattr(adasum, name)
    if name not in ("ADASUM", "Attachment", "JobFinished"):
        assert "Raises:" in DOCSTRINGS[name]
        assert [*inspect.signature(public).parameters] == re.findall(
            r"(?m)^    ([a-z_]+): ", DOCSTRINGS[name]
        )


def names_that_samples_use(code):
    model, rank = Model(), dist.get_rank()
    if "optimizer.insight()" in code or re.search(r"load(?!er)", code):
        optimizer = adasum.DistributedOptimizer(adamw(model.parameters()), insight=True)
        train(model, optimizer, [0])
    else:
        optimizer = adamw(model.parameters())

    def exchange(handle):
        shared.set(f"handle {rank}", handle)
        return [shared.get(f"handle {each}").decode() for each in range(2)]

    shared = store()
    return locals() | {
        "torch": torch,
        "dist": dist,
        "dcp": dcp,
        "adasum": adasum,
        "Path": Path,
        "timedelta": timedelta,
        "DistributedDataParallel": DistributedDataParallel,
        "tensor": torch.ones(2),
        "tensors": [torch.ones(2), torch.ones(3)],
        "loader": [batch(rank, step) for step in range(20)],
        "batch_for": lambda step, rank, size: batch(rank, step),
        "evaluate": lambda model: None,
        "train": dist.barrier,
        "ranks_that_saved": 2,
        "STEPS": 3,
    }


def run_sample(code, folder):
    names, start = names_that_samples_use(code), dist.init_process_group
    place = {"store": dist.PrefixStore("sample", store()), "rank": names["rank"], "world_size": 2}

    def start_anew(backend, **keywords):
        dist.barrier()
        dist.destroy_process_group()
        start(backend, **place | keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(dist, "init_process_group", start_anew)
        exec(code, names)

    # Whatever it has set up must train one model on both ranks.
    model, optimizer = names.get("ddp", names["model"]), names["optimizer"]
    if isinstance(optimizer, adasum.DistributedOptimizer):
        train(model, optimizer, [1, 2])
        optimizer.synchronize()
    else:
        model = model if hasattr(model, "module") else DistributedDataParallel(model)
        train(model, optimizer, [1, 2])
    assert_same_on_all_ranks(*(each.detach() for each in model.parameters()))
    assert not torch.equal(next(model.parameters()), next(Model().parameters()))
    dist.barrier()


def run_with_lighthouse(code, folder, lighthouse):
    os.environ["TORCHFT_LIGHTHOUSE"] = lighthouse
    run_sample(code, folder)


@pytest.mark.transports("shared")
@pytest.mark.parametrize("name", SAMPLES)
def test_the_sample_runs(workers, tmp_path, name):
    code = SAMPLES[name]
    if "reconfigure" in code and torch.__version__ < "2.14":
        pytest.skip("needs torch 2.14")
    with running_lighthouse(2) if "Elastic" in code else contextlib.nullcontext("") as address:
        workers.run(
            2, run_with_lighthouse, {"code": code, "folder": tmp_path, "lighthouse": address}
        )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]


@pytest.mark.long
def test_the_first_run_keeps_its_loss_in_fewer_steps(tmp_path):
    page = (ROOT / "docs/first-run.md").read_text()
    program = script(tmp_path, re.search(r"(?ms)^```py\n(.*?)^```", page)[1])
    for ranks, loss, steps in re.findall(r"node (\d) train.py +# loss (\S+) after (\d+)", page):
        output = torchrun(tmp_path, int(ranks), program).stdout
        found = re.search(r"loss (\S+) after (\d+)", output).groups()
        assert [*map(float, found)] == pytest.approx([float(loss), float(steps)], rel=0.05)
    assert ranks == "4"
