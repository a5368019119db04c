"""Defining and running networks."""

import copy
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import networkx as nx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from imgtoolkit.graph.builder import Graph
from imgtoolkit.graph.dicts import to_graph
from imgtoolkit.graph.layers import Add, Concat, Mul
from imgtoolkit.graph.network import Network, SplitMerge, explode, sequential, to_network

X = torch.randn(4, 3, generator=torch.Generator().manual_seed(0))


def residual(**options):
    block = {"fc": nn.Linear(3, 3), "norm": nn.BatchNorm1d(3), "add": (Add(), [0, -1])}
    graph = {"stem": nn.Linear(3, 3), "block": block, "out": (Mul(), ["block/fc", "block"])}
    return Network(graph, **options)


def by_hand(net, x):
    stem = net.stem(x)
    fc = net.block.fc(stem)
    return fc * (stem + net.block.norm(fc))


def built():
    graph = Graph().add_input_node("x").add_node("fc", nn.Linear(3, 3), "x")
    return graph.add_node("add", Add(), ["x", "fc"]).add_output_node("y", "add")


@st.composite
def programs(draw, depth=2):
    """A random nested graph of one input, with a function that computes it directly."""
    graph, steps, visible = {}, [], [0]
    for name in draw(st.lists(st.sampled_from("abcde"), unique=True, max_size=4)):
        if depth and draw(st.booleans()):
            node, function, inner = draw(programs(depth - 1))
            inputs = [draw(st.sampled_from(visible))]
        else:
            salt, inner = draw(st.integers()), []
            node = lambda *values, salt=salt: hash((salt, *values))  # noqa: E731
            function = lambda *values, node=node: {"": node(*values)}  # noqa: E731
            inputs = draw(st.lists(st.sampled_from(visible), min_size=1, max_size=3))
        graph[name] = (node, inputs)
        steps.append((name, function, inputs))
        visible = [*visible, name, *(f"{name}/{path}" for path in inner)]

    def run(x):
        values = {0: x, "": x}
        for name, function, inputs in steps:
            found = function(*(values[key] for key in inputs))
            values |= {f"{name}/{path}": value for path, value in found.items() if path}
            values[name] = values[""] = found[""]
        return {path: value for path, value in values.items() if path != 0}

    return graph, run, visible[1:]


@given(programs(), st.integers(-1, 2))
def test_random_graphs_match_direct_evaluation_at_any_flattening(program, levels):
    graph, run, _ = program
    expected = run(7)
    net = Network(graph, cache_activations=True)
    assert net(7) == expected.pop("")
    assert net.cache == expected
    assert net.explode(levels)(7) == Network(explode(graph, levels))(7) == net(7)


def test_keywords_free_names_and_several_outputs():
    inner = {"scaled": (lambda value, by: value * by, {"value": "v", "by": "scale"})}
    net = Network(
        {
            "diff": (lambda a, b: a - b, [1, "scale"]),
            "scale": (abs, [0]),
            "skipped": None,
            "inner": (inner, {"v": "diff"}),
            "empty": {},
        },
        outputs={"last": "empty", "first": "diff"},
    )
    assert net(-2, 10) == net.explode()(-2, 10) == {"last": 16, "first": 8}
    assert Network({"both": {"sum": (Add(), [0, 1])}})(1, 2) == 3
    assert Network({"block": {"a": abs, "b": (str, ["block/a"])}})(-1) == "1"
    with pytest.raises(TypeError, match="takes 2 positional"):
        net(1)


def test_explode_keeps_parameter_objects_and_weight_names():
    net = residual()
    for flat in (net.explode(), Network(explode(net.graph))):
        assert list(flat.graph) == ["stem", "block/fc", "block/norm", "block/add", "out"]
        assert list(map(id, flat.parameters())) == list(map(id, net.parameters()))
        flat.load_state_dict(residual().state_dict())
        assert torch.equal(flat(X), by_hand(net, X))
        flat["block/fc"] = nn.Identity()
        assert isinstance(net.block.fc, nn.Linear)


def test_values_are_freed_after_their_last_use():
    seen = []

    def watch(x):
        seen.append(weakref.ref(made := x + 1))
        return made

    graph = {"a": watch, "b": {"c": watch, "d": watch}, "e": lambda _: [r() is None for r in seen]}
    assert Network(graph)(X) == [True, True, False]


def test_the_cache_survives_in_place_layers_and_stays_out_of_copies():
    net = Network({"fc": nn.Linear(3, 9), "block": {"act": nn.ReLU(inplace=True)}}, True)
    assert net(X) is net.cache["block"]
    assert torch.equal(net.cache["fc"], net.fc(X))
    assert copy.deepcopy(net).cache == {}


@pytest.mark.parametrize("make", [residual, built, lambda: residual().explode()])
def test_copies_conversion_compilation_and_threads(make):
    net = make().eval()
    expected = net(X)
    assert torch.equal(pickle.loads(pickle.dumps(net))(X), expected)
    assert copy.deepcopy(net).to(torch.float64)(X.double()).dtype == torch.float64
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(net))
    assert not any(isinstance(part, nn.BatchNorm1d) for part in synced.modules())
    assert torch.equal(synced(X), expected)
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(net, fullgraph=True, backend="eager")(X), expected)
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda n: net(X + n), range(200)))
    assert all(torch.equal(result, net(X + n)) for n, result in enumerate(results))


def test_a_caching_network_compiles():
    net = residual(cache_activations=True).eval()
    torch.compiler.reset()
    torch.compile(net, fullgraph=True, backend="eager")(X)
    torch.testing.assert_close(net.cache["stem"], net.stem(X))


DDP = """
import os, sys, torch
from torch import distributed, nn
from imgtoolkit.graph.layers import Add
from imgtoolkit.graph.network import Network

rank = int(sys.argv[1])
distributed.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=2)
net = Network({"block": {"fc": nn.Linear(1, 1), "add": (Add(), [0, -1])}})
model = nn.parallel.DistributedDataParallel(net)
model(torch.full((1, 1), rank * 4.0)).sum().backward()
print(net.block.fc.weight.grad.item(), flush=True)
distributed.barrier()
distributed.destroy_process_group()
os._exit(0)  # gloo's threads can abort the interpreter while it shuts down
"""


def test_two_processes_average_their_gradients(tmp_path):
    store = (tmp_path / "store").as_uri()
    commands = [[sys.executable, "-c", DDP, rank, store] for rank in "01"]
    with ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(lambda c: subprocess.check_output(c, timeout=200), commands))
    assert [output.split()[-1] for output in outputs] == [b"2.0", b"2.0"]


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(
    "swap",
    [
        lambda net, new: setattr(net.block, "fc", new),
        lambda net, new: net.block.add_module("fc", new),
        lambda net, new: net.block._modules.update(fc=new),
        lambda net, new: net.set_submodule("block.fc", new),
        lambda net, new: net.__setitem__("block/fc", new),
    ],
)
def test_a_replaced_child_is_what_runs(swap, flat):
    net = residual().explode() if flat else residual()
    net(X)
    swap(net, nn.Tanh())
    assert isinstance(net["block/fc"], nn.Tanh)
    assert torch.equal(net(X), by_hand(net, X))


AWKWARD = [
    "cache",
    "training",
    "forward",
    "_modules",
    "_plan",
    "",
    "a.b",
    "a/b",
    "a",
    "%",
    "0",
    "/",
]


@given(
    st.lists(st.sampled_from(AWKWARD) | st.text(max_size=4), unique=True, min_size=1, max_size=6)
)
def test_any_string_is_a_name(names):
    layers = {name: nn.Linear(3, 3) for name in names}
    expected = nn.Sequential(*layers.values())(X)
    graph = Graph().add_input_node("the input")
    for previous, name in zip(["the input", *names], names, strict=False):
        graph.add_node(name, layers[name], previous)
    graph.add_output_node("the output", names[-1])
    for net in (Network(layers, True), Network({"x": layers}).explode(), graph, sequential(layers)):
        net.eval().load_state_dict(net.state_dict())
        assert len(net.state_dict()) == 2 * len(names)
        assert torch.equal(copy.deepcopy(net)(X), expected)
    net = Network(layers)
    setattr(net, names[0], nn.Identity())
    assert isinstance(net[names[0]], nn.Identity) and net.training is True


def test_the_callers_dict_is_left_alone():
    graph = {"block": {"a": (abs, [0]), "b": None}, "c": (str, {0: "block/a"})}
    before = copy.deepcopy(graph)
    Network(graph).explode()
    explode(graph)
    assert graph == before


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ({"a": (abs, ["b"]), "b": (abs, ["a"])}, "cycle: 'a' → 'b' → 'a'"),
        ({"n": {"a": (abs, ["a"])}}, "cycle: 'n/a' → 'n/a'"),
        ({"conv": abs, "n": {"b": (abs, ["cnov"])}}, "'n/b' has the unknown input 'cnov'.*'conv'"),
        ({"a": None, "b": (abs, ["a/c"])}, "unknown input 'a/c'"),
        ({"a": abs, "b": abs, "c": (None, [0, "a"])}, "'c' is None, so it passes on one input"),
        ({"a": (None, ["b"]), "b": (None, ["a"])}, "left-out nodes .* form a cycle"),
        ({"a": abs, "n": {"add": (Add(), [0, 1])}}, "'n/add' reads input 1.*no binding"),
        ({"n": Network({"add": (Add(), [0, 1])})}, "'n' needs a binding"),
        ({"s": nn.Sequential(nn.ReLU()), "b": (abs, ["s/0"])}, "to_network"),
        ({"a": (abs, [-2])}, "'a' has the input -2"),
        ({"a": nn.ReLU}, r"Write ReLU\("),
        ({"a": [nn.ReLU()]}, "sequential"),
        ({1: abs}, "must be a string"),
    ],
)
def test_mistakes_fail_at_construction(graph, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Network(graph)


def test_endless_nesting_is_refused():
    graph = {}
    graph["again"] = graph
    with pytest.raises(ValueError, match="more than 64 deep"):
        Network(graph)


def test_a_failure_keeps_its_type_and_names_the_node():
    with pytest.raises(RuntimeError) as caught:
        Network({"a": {"b": {"fc": nn.Linear(5, 5)}}})(X)
    assert str(caught.value).endswith("In node 'a/b/fc', with input shapes (4, 3).")
    assert str(caught.value).count("In node") == 1
    with pytest.raises(KeyError) as caught:
        Network({"a": {"get": lambda x: {}["gone"]}})(X)
    assert caught.value.args == ("gone",)
    assert caught.value.__notes__ == ["In node 'a/get', with input shapes (4, 3)."]


def test_split_merge_and_to_graph():
    three = SplitMerge([nn.Tanh(), None, {}, {"a": torch.neg}], Concat, post=nn.ReLU())
    assert torch.equal(three(X), torch.cat([X.tanh(), X, -X], 1).relu())
    assert torch.equal(SplitMerge({"merge": torch.exp})(X), X.exp())
    assert torch.equal(Network(to_graph(three))(X), three(X))

    class Gate(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(3, 3)

        def forward(self, x):
            return x * self.fc(x)

    class Louder(Gate):
        def forward(self, x):
            return super().forward(x) * 2

    to_graph.register(Gate, lambda gate: {"score": gate.fc, "gate": (Mul(), [0, -1])})
    model = nn.Sequential(Gate(), Louder())
    flat = to_network(model).explode()
    assert list(flat.graph)[:3] == ["0/score", "0/gate", "1/fc"]
    assert torch.equal(flat(X), model(X)) and flat.state_dict().keys() == model.state_dict().keys()


def test_builder_argument_order_and_tuples():
    graph = Graph().add_input_node("a").add_input_node("b").add_node("divmod", divmod)
    graph.add_edge("b", "divmod").add_edge("a", "divmod")
    assert not graph.graph_is_valid
    with pytest.raises(ValueError, match="needs an output node"):
        graph(1, 2)
    graph.add_node("negate", lambda n: -n, "divmod").add_output_node("rest", "divmod")
    with pytest.raises(ValueError, match="'negate' leads to no output"):
        graph.assert_graph_is_valid()
    graph.add_output_node("negated", "negate").add_output_node("times", ("divmod", 0))
    assert graph(5, 17) == graph.explode()(5, 17) == (2, -3, 3)
    assert graph.input_nodes == ["a", "b"] and graph.output_nodes == ["rest", "negated", "times"]
    assert graph.is_source_node("a") and graph.is_sink_node("rest")
    assert not graph.is_source_node("divmod") and not graph.is_sink_node("divmod")


@pytest.mark.parametrize(
    "refused",
    [
        lambda graph: graph.add_edge("add", "fc"),
        lambda graph: graph.add_edge("fc", "fc"),
        lambda graph: graph.add_edge("fc", "x"),
        lambda graph: graph.add_edge("y", "fc"),
        lambda graph: graph.add_edge("fc", "nowhere"),
        lambda graph: graph.add_node("fc", nn.ReLU(), "x"),
        lambda graph: graph.add_node("new", nn.Linear(1, 1), ["x", "nowhere"]),
    ],
)
def test_a_refused_change_leaves_the_graph_as_it_was(refused):
    graph = built()
    before, keys = graph.to_networkx(), list(graph.state_dict())
    with pytest.raises(ValueError):
        refused(graph)
    assert nx.utils.graphs_equal(before, graph.to_networkx()) and keys == list(graph.state_dict())
    assert torch.equal(graph(X), X + graph.fc(X))


def test_inputs_follow_a_node_to_its_device():
    graph = built().to_device(["fc", "add"], "meta")
    assert graph(X).is_meta and list(graph.state_dict()) == ["fc.weight", "fc.bias"]
    assert graph.get_module_for_nodes("fc") is graph.fc
    assert [p.is_meta for p in graph.get_parameters_for_nodes(["fc", "add", "fc"])] == [True, True]
    assert not graph.to_empty(device="cpu")(X).is_meta
