"""Each patch of torch fits the installed one, and refuses by name where it would not."""

import pkgutil

import pytest
import torch
import torch.distributed as dist

from support.attached import Model, adamw
from support.layouts import mesh_of, shard
from torch_adasum import attach
from torch_adasum._compat import fsdp, patches


def emptied(*_):
    """Stands for a function that a release of torch has changed."""


emptied.__code__ = emptied.__code__.replace(co_filename=torch.__file__)


def test_another_librarys_wrapper_is_no_change_of_torch(monkeypatch):
    monkeypatch.setattr(torch.amp.GradScaler, "step", lambda *_: None)
    assert patches.check.__wrapped__("loss_scale") is None


@pytest.mark.parametrize("name", patches.PATCHES)
def test_it_fits_and_notices_any_change(name, monkeypatch):
    check = patches.check.__wrapped__
    check(name)
    for path, names in patches.PATCHES[name].relies_on.items():
        owner, attribute = path.removesuffix(".fget").replace(":", ".").rsplit(".", 1)
        with monkeypatch.context() as changed:
            if names:
                changed.setattr(pkgutil.resolve_name(owner), attribute, emptied)
            else:
                changed.delattr(pkgutil.resolve_name(owner), attribute)
            with pytest.raises(RuntimeError, match=f"the patch '{name}' does not fit torch"):
                check(name)


@pytest.mark.transports("shared")
@pytest.mark.ranks(2)
def test_an_fsdp_that_would_take_its_own_mean_is_refused():
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

    model = shard(Model(), mesh_of(dp=dist.get_world_size()))
    with pytest.MonkeyPatch.context() as changed:
        changed.setattr(patches, "check", patches.check.__wrapped__)
        changed.setattr(fsdp, "redirect_reductions", fsdp.redirect_reductions.__wrapped__)
        changed.setattr(FSDPParamGroup, "post_backward", emptied)
        with pytest.raises(RuntimeError, match="post_backward no longer uses foreach_reduce"):
            attach(model, adamw(model.parameters()))
