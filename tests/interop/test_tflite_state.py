"""TFLite's variables, subgraphs, signatures, recurrent layers and sparse weights."""

import subprocess

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from opslib import ModelError, cpu, interop
from opslib._cli import main
from ..support.helpers import noise, program
from ..support.tflite_models import Operand, one_operator, run_in_litert, tensor_of

VECTOR, FLAG, HANDLE = np.zeros(3, np.float32), np.zeros(1, bool), "handle"


def packed(graphs, signatures=()):
    """A graph has its tensors, of which Operands are stored, its inputs, outputs and operators."""
    model = schema.ModelT()
    model.version, model.buffers, model.subgraphs, model.operatorCodes = (
        3,
        [schema.BufferT()],
        [],
        [],
    )
    for tensors, inputs, outputs, operators in graphs:
        model.subgraphs.append(graph := schema.SubGraphT())
        graph.inputs, graph.outputs, graph.operators, graph.tensors = inputs, outputs, [], []
        for x in tensors:
            operand = x if isinstance(x, Operand) else Operand(np.zeros(()) if x is HANDLE else x)
            graph.tensors.append(tensor_of(model, operand, stored=x is operand))
            if x is HANDLE:
                graph.tensors[-1].type = schema.TensorType.RESOURCE
        for name, reads, writes, *options in operators:
            graph.operators.append(operator := schema.OperatorT())
            operator.opcodeIndex, operator.inputs, operator.outputs = (
                len(model.operatorCodes),
                reads,
                writes,
            )
            model.operatorCodes.append(code := schema.OperatorCodeT())
            code.builtinCode = getattr(schema.BuiltinOperator, name)
            code.deprecatedBuiltinCode = min(code.builtinCode, 127)
            for fields in options:
                table = f"{name.title().replace('_', '')}Options"
                operator.builtinOptions = getattr(schema, f"{table}T")(**fields)
                operator.builtinOptionsType = getattr(schema.BuiltinOptions, table)
    model.signatureDefs = list(signatures)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def handle(tensor, name):
    return "VAR_HANDLE", [], [tensor], {"container": "", "sharedName": name}


# It gives a, and then a takes b and b takes a + x, so each variable's update reads the other.
SWAPPING = [
    (
        [VECTOR, HANDLE, HANDLE, VECTOR, VECTOR, VECTOR],
        [0],
        [3],
        [
            ("CALL_ONCE", [], [], {"initSubgraphIndex": 1}),
            handle(1, "a"),
            handle(2, "b"),
            ("READ_VARIABLE", [1], [3]),
            ("READ_VARIABLE", [2], [4]),
            ("ADD", [3, 0], [5], {}),
            ("ASSIGN_VARIABLE", [1, 4], []),
            ("ASSIGN_VARIABLE", [2, 5], []),
        ],
    ),
    (
        [HANDLE, HANDLE, Operand(np.float32([1, 2, 3])), Operand(VECTOR)],
        [],
        [],
        [
            handle(0, "a"),
            handle(1, "b"),
            ("ASSIGN_VARIABLE", [0, 2], []),
            ("ASSIGN_VARIABLE", [1, 3], []),
        ],
    ),
]


def in_litert(model, frames):
    litert = Interpreter(
        model_content=model,
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    )
    litert.allocate_tensors()
    for frame in frames:
        litert.set_tensor(litert.get_input_details()[0]["index"], frame)
        litert.invoke()
        yield [litert.get_tensor(x["index"]) for x in litert.get_output_details()]


def agree(backend, model, frames, atol=1e-5):
    bound = interop.load(model).bind(backend)
    state = bound.new_state()
    for frame, expected in zip(frames, in_litert(model, frames), strict=True):
        results = bound.run({bound.inputs[0]: frame}, state=state).values()
        for ours, theirs in zip(results, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=atol, strict=True)
    return bound


def test_variables_are_the_callers_state(backend):
    bound = agree(backend, packed(SWAPPING), noise(6, 3))
    assert [bound(VECTOR + 1)[0].tolist() for _ in range(3)] == [[1, 2, 3]] * 3
    assert bound.new_state()["state/a"].tolist() == [1, 2, 3]


def test_an_export_keeps_its_state_in_the_callers_buffers(tmp_path, monkeypatch):
    (tmp_path / "net.tflite").write_bytes(packed(SWAPPING))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["opslib", "export", "net.tflite", "-o", "."])
    main()
    (tmp_path / "main.c").write_text(
        """#include <stdio.h>
        #include <stdlib.h>
        #include <string.h>
        #include "net.h"
        int main(void) {
            void *tensors[NET_SLOT_COUNT], *constants = malloc(NET_CONSTANTS_SIZE);
            fread(constants, 1, NET_CONSTANTS_SIZE, fopen("net.constants", "rb"));
            if (net_init(constants, NET_CONSTANTS_SIZE)) return 1;
            float x[3] = {10, 10, 10}, y[3];
            for (int n = 0; n < NET_SLOT_COUNT; n++) tensors[n] = net_slots[n].is_output ? y : x;
            for (const opslib_state *s = net_states; s < net_states + NET_STATE_COUNT; s++)
                tensors[s->input] = tensors[s->output] =
                    memcpy(malloc(s->nbytes), s->first, s->nbytes);
            for (int n = 0; n < 5; n++) {
                net_run(constants, tensors, malloc(NET_WORKSPACE_SIZE + 1), 0, NET_UNITS, NULL);
                printf("%g ", y[1]);
            }
        }"""
    )
    subprocess.run(
        [program("cc"), "main.c", "net.o", "-lm", "-o", "main"], cwd=tmp_path, check=True
    )
    assert subprocess.check_output(["./main"], cwd=tmp_path, text=True) == "2 0 12 10 22 "


def test_a_model_with_state_has_a_profile(tmp_path, monkeypatch, capsys):
    (tmp_path / "net.tflite").write_bytes(packed(SWAPPING))
    monkeypatch.setattr("sys.argv", ["opslib", "profile", str(tmp_path / "net.tflite")])
    main()
    assert "element-wise" in capsys.readouterr().out


def test_the_condition_of_a_while_may_assign_a_variable(backend):
    number, one, six = np.zeros(1, np.float32), *(Operand(np.float32([x])) for x in (1, 6))
    start = [("CALL_ONCE", [], [], {"initSubgraphIndex": 1}), handle(2, "a")]
    turns = "WHILE", [0], [1], {"condSubgraphIndex": 2, "bodySubgraphIndex": 3}
    counts = [
        ("READ_VARIABLE", [3], [4]),
        ("ADD", [4, 1], [5], {}),
        ("ASSIGN_VARIABLE", [3, 5], []),
    ]
    graphs = [
        ([number, number, HANDLE, number], [0], [3], [*start, turns, ("READ_VARIABLE", [2], [3])]),
        ([HANDLE, one], [], [], [handle(0, "a"), ("ASSIGN_VARIABLE", [0, 1], [])]),
        (
            [number, six, FLAG, HANDLE, number, number],
            [0],
            [2],
            [handle(3, "a"), *counts, ("LESS", [0, 1], [2])],
        ),
        ([number, one, number], [0], [2], [("ADD", [0, 1], [2], {})]),
    ]
    agree(backend, packed(graphs), np.float32([[-3], [9], [2]]))


def test_a_while_holds_an_if(backend):
    number, stored = np.zeros(1, np.float32), [Operand(np.float32([x])) for x in (100, 9)]
    branches = {"thenSubgraphIndex": 3, "elseSubgraphIndex": 4}
    graphs = [
        (
            [number, number],
            [0],
            [1],
            [("WHILE", [0], [1], {"condSubgraphIndex": 1, "bodySubgraphIndex": 2})],
        ),
        ([number, stored[0], FLAG], [0], [2], [("LESS", [0, 1], [2])]),
        (
            [number, stored[1], FLAG, number],
            [0],
            [3],
            [("LESS", [0, 1], [2]), ("IF", [2, 0], [3], branches)],
        ),
        ([number, stored[1], number], [0], [2], [("ADD", [0, 1], [2], {})]),
        ([number, number], [0], [1], [("MUL", [0, 0], [1], {})]),
    ]
    assert (
        "loop" in agree(backend, packed(graphs), np.float32([[-50], [3], [200]])).kernel.algorithm
    )
    graphs[4] = (
        [number, number],
        [0],
        [1],
        [("WHILE", [0], [1], {"condSubgraphIndex": 1, "bodySubgraphIndex": 2})],
    )
    with pytest.raises(ModelError, match="call themselves"):
        interop.load(packed(graphs))


def test_a_signature_picks_a_subgraph_and_names_its_ends():
    ends = [[schema.TensorMapT(name, n)] for n, name in enumerate("xy")]
    graphs = [([VECTOR, VECTOR], [0], [1], [(name, [0], [1])]) for name in ("ABS", "NEG")]
    model = packed(graphs, [schema.SignatureDefT(*ends, "negate", 1)])
    assert interop.load(model, signature="negate").bind(cpu).run({"x": VECTOR + 2})["y"][0] == -2
    assert interop.load(model).bind(cpu)(VECTOR + 2)[0][0] == 2
    with pytest.raises(ModelError, match="no signature 'other'; it has 'negate'"):
        interop.load(model, signature="other")


def layer(name, table, x, operands, outputs, **options):
    """An operand is the shape of a weight, a list for that of a variable, or None."""

    def edit(model):
        (graph,) = model.subgraphs
        for n, operand in enumerate(operands, 1):
            if isinstance(operand, list):
                graph.tensors[n].isVariable, graph.tensors[n].buffer = True, 0
            graph.operators[0].inputs[n] = -1 if operand is None else n

    stored = [Operand(noise(*(shape or (1,)), seed=n) / 3) for n, shape in enumerate(operands)]
    results = [Operand(np.zeros(shape, np.float32)) for shape in outputs]
    return one_operator(name, [Operand(x, True), *stored], results, table, edit, **options)


RNN = [(6, 5), (6, 6), (6,), [2, 6]]
# It has coupled gates, peepholes and a projection.
CELL = [None, *[(6, 5)] * 3, None, *[(6, 4)] * 3, None, (6,), (6,), None, *[(6,)] * 3, (4, 6), (4,)]
STATES, TANH = [[2, 4], [2, 6]], {"fusedActivationFunction": 4}
CLIPS = {"cellClip": 0.4, "projClip": 0.3, **TANH}
LAYERS = {
    "RNN": ("RNN", (2, 5), RNN, [(2, 6)], TANH),
    "UNIDIRECTIONAL_SEQUENCE_RNN": ("SequenceRNN", (2, 3, 5), RNN, [(2, 3, 6)], TANH),
    "BIDIRECTIONAL_SEQUENCE_RNN": (
        "BidirectionalSequenceRNN",
        (3, 2, 5),
        RNN * 2 + [None] * 3,
        [(3, 2, 6)] * 2,
        {"timeMajor": True, **TANH},
    ),
    "LSTM": ("LSTM", (2, 5), [*CELL, *STATES, None, *[(6,)] * 3], [(2, 4)], CLIPS),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": (
        "UnidirectionalSequenceLSTM",
        (2, 3, 5),
        CELL + STATES,
        [(2, 3, 4)],
        CLIPS,
    ),
    "BIDIRECTIONAL_SEQUENCE_LSTM": (
        "BidirectionalSequenceLSTM",
        (3, 2, 5),
        CELL * 2 + STATES * 2 + [None] * 9,
        [(3, 2, 8)],
        {"mergeOutputs": True, **CLIPS},
    ),
    "SVDF": ("SVDF", (2, 5), [(6, 5), (6, 4), (3,), [2, 24]], [(2, 3)], {"rank": 2}),
}


@pytest.mark.parametrize("name", LAYERS)
def test_recurrent_layers_keep_their_states(name):
    table, shape, operands, outputs, options = LAYERS[name]
    agree(
        cpu, layer(name, table, noise(*shape), operands, outputs, **options), noise(5, *shape), 1e-4
    )


@pytest.mark.parametrize("is_sound", [True, False])
def test_weights_in_sparse_blocks(is_sound):
    def sparse(model):
        def vector(values):
            return schema.Int32VectorT(values)

        levels = [schema.DimensionMetadataT(0, size) for size in (2, 0, 2, 2)]
        levels[1] = schema.DimensionMetadataT(
            1, 0, 1, vector([0, 2, 3]), 1, vector([0, 2, 1 if is_sound else 3])
        )
        tensor = model.subgraphs[0].tensors[0]
        tensor.shape, tensor.sparsity = (
            [4, 6],
            schema.SparsityParametersT([0, 1, 2, 3], [0, 1], levels),
        )

    model = one_operator("DENSIFY", [Operand(noise(12))], [Operand(noise(4, 6))], edit=sparse)
    if is_sound:
        np.testing.assert_array_equal(
            interop.load(model).bind(cpu)()[0], run_in_litert(model, [])[0]
        )
    else:
        with pytest.raises(ModelError, match="indices of a sparse tensor"):
            interop.load(model)
