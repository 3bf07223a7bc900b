"""What attach refuses, and where it changes nothing."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

from support.attached import Model, Simulation, adamw, attached_ddp, batch, stretch_of, train, whole
from support.layouts import mesh_of, shard
from torch_adasum import DistributedOptimizer, adasum_hook, attach

pytestmark = pytest.mark.transports("shared")


def check_changes_nothing():
    model = Model()
    optimizer = adamw(model.parameters())
    attachment = attach(model, optimizer, tuned_for=8)
    train(model, optimizer, range(2), position=0)
    Simulation(1).train(range(2)).check(model.parameters(), tolerance=1e-15)
    assert (stretch_of(attachment), attachment.stats()["adasum/effective_ranks"]) == (1, 1)
    assert (attachment.progress, attachment.steps_taken) == (2, 2)


def test_with_no_process_group_it_changes_nothing():
    check_changes_nothing()


@pytest.mark.ranks(1)
def test_on_one_rank_it_changes_nothing():
    check_changes_nothing()


@pytest.mark.parametrize("tuned_for", [0, -2, "inf", "two", True, None])
def test_tuned_for_is_a_positive_number(tuned_for):
    with pytest.raises(ValueError, match="a number above 0"):
        attach(Model(), adamw(Model().parameters()), tuned_for)


@pytest.mark.parametrize("optimizer", [None, []])
def test_a_model_needs_an_optimizer(optimizer):
    with pytest.raises(TypeError, match="needs a model and its optimizer"):
        attach(Model(), optimizer)


@pytest.mark.ranks(3)
def test_after_a_refusal_the_model_can_still_be_attached(rank, size):
    model = DistributedDataParallel(Model())
    optimizer = adamw(model.parameters())
    with pytest.raises(ValueError, match=r"not data-parallel.*Wrap it"):
        attach(model.module, optimizer)
    with pytest.raises(ValueError, match="owns none of the model's parameters"):
        attach(model, adamw(Model().parameters()))
    with pytest.raises(ValueError, match="1 of this AdamW's parameters are not in the model"):
        attach(model, adamw([*model.parameters(), nn.Parameter(torch.ones(1))]))
    with pytest.raises(TypeError, match="takes torch's optimizers, not Parameter"):
        attach(model, model.parameters())
    with pytest.raises(ValueError, match=r"keep is 'steps'.*loss.*samples"):
        attach(model, optimizer, keep="steps")
    with pytest.raises(ValueError, match=r"same keep, but it is .?loss.? on ranks \[0\]"):
        attach(model, optimizer, keep="samples" if rank else " Loss")
    with pytest.raises(ValueError, match=r"same tuned_for, but it is 3 on ranks \[0\]; 1 on"):
        attach(model, optimizer, tuned_for=3 if rank == 0 else 1)
    with pytest.raises(ValueError, match="same compression"):
        attach(model, optimizer, compression=torch.float16 if rank == 0 else None)

    attachment = attach(model, optimizer)
    train(model, optimizer, range(2))
    Simulation(size).train(range(2)).check(model.parameters(), attachment)


@pytest.mark.ranks(2)
def test_a_second_attach_or_hook(size):
    model, optimizer, _ = attached_ddp()
    with pytest.raises(RuntimeError, match="already attached"):
        attach(model, adamw(model.parameters()))
    with pytest.raises(RuntimeError, match="only be called once"):
        model.register_comm_hook(None, adasum_hook)

    model = fully_shard(Model(), mesh=mesh_of(dp=size))
    optimizer = adamw(model.parameters())
    attach(model, optimizer)
    with pytest.raises(RuntimeError, match="already attached"):
        attach(model, optimizer)

    model = DistributedDataParallel(Model())
    model.register_comm_hook(None, adasum_hook)
    with pytest.raises(RuntimeError, match="already has the communication hook adasum_hook"):
        attach(model, adamw(model.parameters()))


@pytest.mark.ranks(2)
def test_other_wrappers_are_refused_by_name(rank, size):
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from torch.distributed.pipelining import PipelineStage

    model, cpu = DistributedDataParallel(Model()), torch.device("cpu")
    plain = adamw(model.parameters())
    for name, wrapper, optimizer in [
        ("FSDP1", FullyShardedDataParallel(Model(), device_id=cpu), plain),
        ("pipeline stages", PipelineStage(model, rank, size, cpu), plain),
        (
            "ZeroRedundancyOptimizer",
            model,
            ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam),
        ),
        ("DeepSpeed", type("DeepSpeedEngine", (nn.Module,), {})(), plain),
        ("a DistributedOptimizer", model, DistributedOptimizer(adamw(Model().parameters()))),
    ]:
        with pytest.raises(TypeError, match=f"does not support {name}"):
            attach(wrapper, optimizer)


@pytest.mark.ranks(4)
def test_the_module_of_a_pipeline_stage_is_refused():
    from torch.distributed.pipelining import PipelineStage

    mesh = mesh_of(pp=2, dp=2)
    model = DistributedDataParallel(Model(), process_group=mesh["dp"].get_group())
    place = mesh.get_local_rank("pp"), 2, torch.device("cpu")
    stage = PipelineStage(model, *place, group=mesh["pp"].get_group())
    with pytest.raises(ValueError, match="If the others hold other stages"):
        attach(stage.submod, adamw(model.parameters()))


@pytest.mark.ranks(4)
def test_parameters_that_are_ignored_or_have_their_own_mesh(size):
    model = Model()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["head.bias"])
    with pytest.raises(ValueError, match=r"ignores head\.bias"):
        attach(DistributedDataParallel(model), adamw(model.parameters()))

    model = Model()
    fully_shard(model, mesh=mesh_of(dp=size), ignored_params={model.up.bias})
    with pytest.raises(ValueError, match=r"ignores up\.bias"):
        attach(model, adamw(model.parameters()))

    model = Model()
    fully_shard(model.down, mesh=mesh_of(experts=2, dp=2)["dp"])
    fully_shard(model, mesh=mesh_of(dp=size))
    with pytest.raises(ValueError, match=r"down\.weight has a data-parallel mesh of its own"):
        attach(model, adamw(model.parameters()))
    dist.barrier()


@pytest.mark.ranks(2)
def test_lbfgs_is_refused():
    with pytest.raises(TypeError, match="does not support LBFGS"):
        attached_ddp(make=torch.optim.LBFGS)


@pytest.mark.ranks(2)
def test_replicas_that_only_a_hook_knows_are_refused(rank, size):
    model = fully_shard(Model(), mesh=mesh_of(dp=size))
    attach(model, adamw(model.parameters()))
    model.set_all_reduce_hook(lambda shard: None)
    with pytest.raises(RuntimeError, match=r"set_all_reduce_hook.*mesh of replicas and shards"):
        model(batch(rank, 0)).backward()


@pytest.mark.ranks(4)
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_model_that_may_be_one_part_of_another_is_refused(wrapper):
    mesh = mesh_of(stages=2, dp=2)["dp"]
    if wrapper == "ddp":
        model = DistributedDataParallel(Model(), process_group=mesh.get_group())
    else:
        model = fully_shard(Model(), mesh=mesh)
    optimizer = adamw(model.parameters())
    with pytest.raises(ValueError, match=r"2 of the job's 4 ranks.*stages.*whole_model=True"):
        attach(model, optimizer)
    attachment = attach(model, optimizer, whole_model=True)
    train(model, optimizer, range(2), mesh.get_local_rank())
    Simulation(2).train(range(2)).check(model.parameters(), attachment)


def check_refused_step(model, optimizer, message):
    before = [each.detach().clone() for each in model.parameters()]
    with pytest.raises(RuntimeError, match=message):
        optimizer.step()
    assert all(map(torch.equal, model.parameters(), before))


@pytest.mark.ranks(2)
def test_a_new_wrapper_is_refused_until_it_is_attached(rank, size):
    model, optimizer, _ = attached_ddp()
    train(model, optimizer, range(2))
    model = DistributedDataParallel(model.module)
    optimizer.zero_grad()
    model(batch(rank, 2)).backward()
    check_refused_step(model, optimizer, r"up\.weight was not reduced by attach.*attach again")

    attachment = attach(model, optimizer)
    train(model, optimizer, range(2, 4))
    Simulation(size).train(range(4)).check(model.parameters(), attachment)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", ["no_sync", "inner module", "two forward passes first"])
def test_a_gradient_that_ddp_did_not_reduce_is_refused(rank, how):
    model, optimizer, _ = attached_ddp()
    train(model, optimizer, range(2))
    optimizer.zero_grad()
    if how == "no_sync":
        with model.no_sync():
            model(batch(rank, 2)).backward()
    elif how == "inner module":
        model.module(batch(rank, 2)).backward()
    else:
        for loss in [model(batch(rank, 2)), model(batch(rank, 3))]:
            loss.backward()
    check_refused_step(model, optimizer, "was not reduced by attach.*no_sync")


@pytest.mark.ranks(2)
def test_a_model_that_was_converted_and_back_is_refused(rank):
    """That takes DDP's hooks off its parameters."""
    model, optimizer, _ = attached_ddp()
    train(model, optimizer, range(2))
    model.float().double().zero_grad()
    model(batch(rank, 2)).backward()
    check_refused_step(model, optimizer, "was not reduced by attach.*dtype")


@pytest.mark.ranks(2)
def test_a_parameter_that_is_added_from_outside_the_model_is_refused(rank):
    model, optimizer, _ = attached_ddp()
    scale = nn.Parameter(torch.ones((), dtype=torch.float64))
    optimizer.add_param_group({"params": [scale]})
    (scale * model(batch(rank, 0))).backward()
    check_refused_step(model, optimizer, "not in the attached model")


@pytest.mark.ranks(2)
def test_thawing_under_a_static_graph_is_refused(rank):
    model = Model()
    model.up.requires_grad_(False)
    model, optimizer, _ = attached_ddp(model, ddp={"static_graph": True})
    train(model, optimizer, range(2))
    model.module.up.requires_grad_(True)
    model(batch(rank, 2)).backward()
    check_refused_step(model, optimizer, r"up\.weight was not reduced.*static graph")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_steps_inside_the_backward_pass_are_refused(rank, size, wrapper):
    model = Model()
    model = DistributedDataParallel(model) if wrapper == "ddp" else shard(model, mesh_of(dp=size))
    optimizers = {each: adamw([each]) for each in model.parameters()}
    attach(model, list(optimizers.values()))
    for each in optimizers:
        each.register_post_accumulate_grad_hook(lambda parameter: optimizers[parameter].step())
    with pytest.raises(RuntimeError, match="steps inside the backward pass"):
        model(batch(rank, 0)).backward()
    assert all(map(torch.equal, map(whole, optimizers), Model().parameters()))
