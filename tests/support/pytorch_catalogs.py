"""Resumes what PyTorch lists for its own tests. Those lists change global settings, so use `forks`."""

import copy
import warnings

import ckptd
import torch
from resuming import through_ckptd
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.common_optimizers import optim_db
from trees import assert_same


def _optimizer_job(info, options, seed):
    torch.manual_seed(seed)
    model = torch.nn.ParameterList([torch.randn(3, 4), torch.randn(4, 2)])
    return {"model": model, "optimizer": info.optim_cls(model.parameters(), **copy.deepcopy(options))}


def _train(job, info, steps):
    def closure():
        job["optimizer"].zero_grad()
        loss = (job["model"][0] @ job["model"][1] - 1).square().mean()
        loss.backward()
        for parameter in job["model"] if info.only_supports_sparse_grads else ():
            parameter.grad = parameter.grad.to_sparse()
        return loss

    for _ in range(steps):
        job["optimizer"].step(closure)


def resume_optimizers(run):
    warnings.simplefilter("ignore")
    cases = [(info, each.kwargs) for info in optim_db for each in info.optim_inputs_func(device="cpu")]
    assert len(cases) > 50
    with ckptd.Checkpointer(run) as checkpointer:
        for info, options in cases:
            old = _optimizer_job(info, options, 0)
            _train(old, info, 2)
            new, stepped = _optimizer_job(info, options, 1), _optimizer_job(info, options, 2)
            _train(stepped, info, 1)
            for job in (new, stepped):
                through_ckptd(checkpointer, old, job)
            for job in (old, new, stepped):
                _train(job, info, 2)
            for job in (new, stepped):
                for part in job:
                    assert_same(job[part].state_dict(), old[part].state_dict(), f"{info.name} {options}")


def _tensors_in(output):
    return [each.detach() for each in torch.utils._pytree.tree_leaves(output) if torch.is_tensor(each)]


def resume_modules(run):
    warnings.simplefilter("ignore")
    assert len(module_db) > 100
    with ckptd.Checkpointer(run) as checkpointer:
        for info in module_db:
            samples = info.module_inputs_func(
                info, device="cpu", dtype=torch.float64, requires_grad=False, training=True
            )
            for sample in samples[:: len(samples) // 8 + 1]:  # the others differ mostly in their inputs

                def make(sample=sample, info=info):
                    built = sample.constructor_input
                    return info.module_cls(*copy.deepcopy(built.args), **copy.deepcopy(built.kwargs)).double()

                def call(module, given=sample.forward_input):
                    torch.manual_seed(0)
                    return _tensors_in(module(*copy.deepcopy(given.args), **copy.deepcopy(given.kwargs)))

                old = make()
                call(old)  # which gives a lazy module its shapes, and a norm its statistics
                new = through_ckptd(checkpointer, {"model": old}, {"model": make()})["model"]
                assert_same(new.state_dict(), old.state_dict(), info.name)
                assert_same(call(new), call(old), info.name)
