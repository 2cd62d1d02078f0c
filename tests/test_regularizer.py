"""`RMLRegularizer` behaves as any `nn.Module` does."""

import copy
import shutil

import pytest
import torch

import mvdist
from mvdist.nn.generator import RowGenerator


def regulariser(**settings):
    torch.manual_seed(0)
    return mvdist.RMLRegularizer([6, 4], width=16, feedforward=16, **settings)


def loss_and_gradient(module, dtype=torch.float32, autocast=None, seed=0):
    rng = torch.Generator().manual_seed(1)
    views = [torch.randn(16, dim, generator=rng).to(dtype).requires_grad_() for dim in (6, 4)]
    torch.manual_seed(seed)
    with torch.autocast("cpu", autocast, enabled=autocast is not None):
        loss = module(views)
    gradients = torch.autograd.grad(loss, [*views, *module.parameters()])
    return loss.detach(), torch.cat([gradient.flatten().float() for gradient in gradients])


def test_eval_has_no_dropout_and_draws_nothing():
    module = regulariser()
    assert loss_and_gradient(module, seed=1)[0] != loss_and_gradient(module, seed=2)[0]
    expected = loss_and_gradient(regulariser(view_dropout=0, block_dropout=0).eval(), seed=1)
    torch.testing.assert_close(loss_and_gradient(module.eval(), seed=2), expected, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(2).get_state())
    torch.testing.assert_close(loss_and_gradient(copy.deepcopy(module).train()), loss_and_gradient(regulariser()))


@pytest.mark.parametrize("autocast", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_16_bits_give_nearly_the_fp32_result(dtype, autocast):
    expected_loss, expected = loss_and_gradient(regulariser())
    loss, gradient = loss_and_gradient(regulariser().to(dtype), dtype, autocast)
    torch.testing.assert_close(loss, expected_loss, rtol=0.01, atol=0)
    assert (gradient - expected).norm() < 0.1 * expected.norm()


def test_it_compiles_as_one_graph():
    compiled = torch.compile(regulariser(), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(loss_and_gradient(compiled), loss_and_gradient(regulariser()))


@pytest.mark.skipif(not shutil.which("g++"), reason="torch's default backend needs a C++ compiler")
def test_compiled_code_draws_the_same_numbers():
    """The whole module takes a minute to compile. Its integers are the part that generated C++ gets wrong."""

    def draw(key):
        return RowGenerator(key, torch.arange(4)).integers(5)

    assert torch.equal(torch.compile(draw, fullgraph=True)(torch.tensor(3)), draw(torch.tensor(3)))
