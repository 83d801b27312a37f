"""Converted models under FSDP2 and tensor parallelism, in a group of one process."""

import copy

import pytest
import torch
from torch import distributed, nn

from support.references import assert_same

pytestmark = pytest.mark.skipif(torch.__version__ < "2.11", reason="needs FSDP2 on the CPU")


@pytest.fixture
def mesh():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield distributed.device_mesh.init_device_mesh("cpu", (1,))
    distributed.destroy_process_group()


def blocks():
    return nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(2)))


def test_compiled_fsdp_blocks_use_the_current_weights(ao, mesh):
    from torch.distributed.fsdp import fully_shard

    model, x = ao.convert(blocks(), include="*"), torch.randn(8, 32)
    twin = copy.deepcopy(model)
    for block in model:
        block.compile(backend="aot_eager")
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        model.train()(x).sum().backward()
        optimizer.step()
        twin.load_state_dict({k: v.full_tensor() for k, v in model.state_dict().items()})
        with torch.no_grad():
            assert_same(model.eval()(x), twin(x))


@pytest.mark.parametrize("verb", ["convert", "freeze"])
def test_tensor_parallelism_is_refused(ao, mesh, verb):
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    model = parallelize_module(
        getattr(ao, verb)(blocks(), include="*"), mesh, {"0.0": ColwiseParallel()}
    )
    with pytest.raises(RuntimeError, match="do not support tensor parallelism"):
        model(torch.randn(8, 32))
