"""Our graph layers against torch-geometric's own."""

import pytest
import torch
from torch.testing import assert_close
from torch_geometric.nn import LGConv, LightGCN, SimpleConv

from pipeline.methods.backbones.propagation import Propagation, click_graph
from tests.planted import checkerboard, model_of, shaken

DATA, _ = checkerboard()
NODES = DATA.users + DATA.items


@pytest.mark.parametrize("self_loops", [False, True])
def test_the_graph_is_a_valid_edge_index_of_the_clicks(self_loops):
    graph = click_graph(DATA, self_loops=self_loops).validate()
    clicks = set(zip(DATA.user.tolist(), (DATA.item + DATA.users).tolist(), strict=True))
    loops = {(node, node) for node in range(NODES) if self_loops}
    assert sorted(map(tuple, graph.as_tensor().T.tolist())) == sorted(clicks | {pair[::-1] for pair in clicks} | loops)


@pytest.mark.parametrize("self_loops", [False, True])
@pytest.mark.parametrize(("theirs", "normalised"), [(LGConv, True), (SimpleConv, False)])
def test_a_layer_and_its_gradient_are_torch_geometrics(theirs, normalised, self_loops):
    graph = click_graph(DATA, self_loops=self_loops)
    x = torch.randn(NODES, 6, generator=torch.Generator().manual_seed(0), requires_grad=True)
    outputs = Propagation(graph, normalised=normalised)(x), theirs()(x, graph.as_tensor())
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(each.sin().sum(), x) for each in outputs))


def test_lightgcn_is_torch_geometrics():
    ours, theirs = shaken(model_of("lightgcn", DATA)).gamma, LightGCN(NODES, 16, num_layers=2)
    theirs.embedding.weight.data = torch.cat([ours.users, ours.items]).detach()
    assert_close(torch.cat(ours.whole()), theirs.get_embedding(click_graph(DATA, self_loops=False).as_tensor()))
