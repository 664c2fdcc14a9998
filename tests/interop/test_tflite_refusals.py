"""What the TFLite importer does not read, or cannot make sense of, is a ModelError."""

import random

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from numpy.testing import assert_array_equal

from opslib import DeviceError, ModelError, cpu, interop
from opslib.interop._tflite import reader
from opslib.interop._tflite.schema import TABLES
from ..support.tflite_models import Operand, one_operator
from .test_tflite_import import CASES, INTEGERS, POSITIVE, WHOLE, X, codes, integers, result, stored


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "model").write_bytes(content)
        return interop.load(tmp_path / "model")

    return load


def product(edit=None):
    weights = codes(3, 5, zero_point=0, is_input=False)
    return one_operator("FULLY_CONNECTED", [POSITIVE, weights], [result()], "FullyConnected", edit)


def setting(place, **fields):
    def edit(model):
        graph = model.subgraphs[0]
        operator, tensor = graph.operators[0], graph.tensors[1]
        tables = {
            "model": model,
            "code": model.operatorCodes[0],
            "graph": graph,
            "operator": operator,
            "options": operator.builtinOptions,
            "tensor": tensor,
            "quantization": tensor.quantization,
            "buffer": model.buffers[tensor.buffer],
        }
        assert fields.keys() <= vars(tables[place]).keys()
        vars(tables[place]).update(fields)

    return edit


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (setting("model", version=4), "schema version 4"),
        (setting("model", externalBuffers=[schema.ExternalBufferT()]), "Model.external_buffers"),
        (setting("code", version=99), "FULLY_CONNECTED version 99"),
        (setting("code", builtinCode=32, deprecatedBuiltinCode=32, customCode="ADD"), "custom ADD"),
        (setting("operator", intermediates=[0]), "Operator.intermediates"),
        (setting("operator", customOptions=[1]), "Operator.custom_options"),
        (setting("operator", mutatingVariableInputs=[True, False]), "mutating_variable_inputs"),
        (setting("operator", largeCustomOptionsOffset=8), "large_custom_options_offset"),
        (setting("operator", builtinOptions2Type=1), "builtin_options_2_type"),
        (setting("operator", builtinOptionsType=schema.BuiltinOptions.MulOptions), "MulOptions"),
        (setting("operator", inputs=[0, 1, -1, 0]), "input 3 is not supported"),
        (setting("operator", inputs=[0, -2]), "no tensor -2"),
        (setting("operator", opcodeIndex=1), "no operator code 1"),
        (setting("options", weightsFormat=1), "weights_format = 1"),
        (setting("options", quantSpec=[1]), "quant_spec"),
        (setting("options", quantizedBiasType=schema.TensorType.INT16), "quantized_bias_type"),
        (setting("options", fusedActivationFunction=4), "fused activation 4"),
        (setting("tensor", isVariable=True), "Tensor.is_variable"),
        (setting("tensor", externalBuffer=1), "Tensor.external_buffer"),
        (setting("tensor", sparsity=schema.SparsityParametersT()), "levels of a sparse tensor"),
        (setting("tensor", quantization=None), "without a scale"),
        (setting("tensor", shape=[3, 4]), "15 bytes are not"),
        (setting("quantization", zeroPoint=[3]), "zero point 0"),
        (
            setting("quantization", detailsType=2, details=schema.BlockwiseQuantizationT()),
            "zero points of blocks",
        ),
        (
            setting("quantization", detailsType=1, details=schema.CustomQuantizationT()),
            "details",
        ),
        (setting("buffer", data=None, offset=2**40, size=15), "truncated"),
        (setting("graph", outputs=[9]), "no tensor 9"),
    ],
)
def test_a_field_that_is_not_read_is_refused(load, edit, message):
    with pytest.raises(ModelError, match=message):
        load(product(edit)).bind(cpu)


@pytest.mark.parametrize(
    "edit",
    [
        setting("model", description="a model", metadata=[schema.MetadataT()]),
        setting("code", deprecatedBuiltinCode=0),
        setting("code", builtinCode=0),
        setting("graph", name="main", debugMetadataIndex=0),
        setting("operator", intermediates=[], mutatingVariableInputs=[False], debugMetadataIndex=0),
        setting("operator", builtinOptionsType=0, builtinOptions=None),
        setting("tensor", hasRank=True, shapeSignature=[-1, 5]),
        setting("quantization", min=[-1.0], max=[1.0]),
    ],
)
def test_a_field_that_changes_nothing_is_accepted(load, edit):
    ours, expected = (load(x).bind(cpu)(POSITIVE.array) for x in (product(edit), product()))
    assert_array_equal(ours, expected)


def test_defaults_that_are_written_out_are_accepted(load, monkeypatch):
    shorter, start_object = product(), flatbuffers.Builder.StartObject

    def start(builder, count):
        builder.ForceDefaults(True)
        start_object(builder, count)

    monkeypatch.setattr(flatbuffers.Builder, "StartObject", start)
    assert len(product()) > len(shorter)
    assert load(product()).graph == load(shorter).graph


@pytest.mark.parametrize(
    "kind",
    [
        "Model",
        "SubGraph",
        "OperatorCode",
        "Operator",
        "Tensor",
        "QuantizationParameters",
        "Buffer",
        "FullyConnectedOptions",
    ],
)
def test_a_field_of_a_newer_schema_is_refused(load, monkeypatch, kind):
    def start(builder):
        builder.StartObject(31)
        builder.PrependInt32Slot(30, 1, 0)

    monkeypatch.setattr(schema, f"{kind}Start", start)
    with pytest.raises(ModelError, match=f"field 30 of {kind}, of a newer schema"):
        load(product()).bind(cpu)


@pytest.mark.parametrize("kind", TABLES)
def test_the_schema_agrees_with_litert(kind):
    class Recorder:
        def __getattr__(self, method):
            return lambda slot, value, default: added.append((method, slot, default))

    types = {
        "b": "Int8",
        "B": "Uint8",
        "i": "Int32",
        "I": "Uint32",
        "Q": "Uint64",
        "f": "Float32",
        "?": "Bool",
    }
    for name, field in TABLES[kind].items():
        if name in ("new_height", "new_width", "deprecated_tag"):
            continue  # Deprecated fields keep their slots, but have no functions.
        added = []
        getattr(schema, f"{kind}Add{name.title().replace('_', '')}")(Recorder(), 0)
        wanted = (
            f"Prepend{types.get(field.type, 'UOffsetTRelative')}Slot",
            field.slot,
            field.default,
        )
        assert added[0][1] == field.slot if field.type == "-" else added == [wanted]


def test_an_unknown_custom_option_is_refused(load):
    *operands, options = next(x.values for x in CASES if x.id == "TFLite_Detection_PostProcess")
    assert load(one_operator(*operands, **options, _output_quantized=True)).graph
    with pytest.raises(ModelError, match="custom option 'soft_nms'"):
        load(one_operator(*operands, **options, soft_nms=True)).bind(cpu)


def refusal(message, name, *inputs, to=None, table=None, **options):
    return pytest.param(
        one_operator(name, inputs, [to or result()], table, **options), message, id=message
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        refusal(
            "L2NormOptions.fused", "L2_NORMALIZATION", X, table="L2Norm", fusedActivationFunction=1
        ),
        refusal("takes no options", "RELU", X, table="LeakyRelu", alpha=0.5),
        refusal("padding 2", "MAX_POOL_2D", X, table="Pool2D", padding=2),
        refusal(
            "mode 2", "MIRROR_PAD", POSITIVE, integers([[1, 1]] * 2), table="MirrorPad", mode=2
        ),
        refusal("values_count 3", "PACK", X, X, table="Pack", valuesCount=3),
        refusal("out_data_type is INT32", "CAST", WHOLE[0], table="Cast", outDataType=2),
        refusal("makes float32", "ABS", X, to=INTEGERS),
        refusal("do not lie in", "SLICE", POSITIVE, integers([2, 0]), integers([2, 5])),
        refusal("from -1", "SLICE", POSITIVE, integers([-1, 0]), integers([-1, 5])),
        refusal(
            "index 3 is out of range",
            "STRIDED_SLICE",
            POSITIVE,
            *map(integers, ([3], [4], [1])),
            table="StridedSlice",
            shrinkAxisMask=1,
        ),
        refusal("crops", "BATCH_TO_SPACE_ND", X, integers([2]), integers([[-1, 0]])),
        refusal("do not lead", "RANGE", *map(integers, (0, 5, -1)), to=INTEGERS),
        refusal("divisor is 0", "FLOOR_MOD", WHOLE[0], integers(0), to=INTEGERS),
        refusal("exponent is negative", "POW", WHOLE[0], integers(-1), to=INTEGERS),
        refusal("zero point 0", "NEG", codes(4), to=codes(4)),
        refusal("must have rank 4", "CONV_2D", POSITIVE, stored(1, 1, 1, 5)),
        refusal(
            "the bias must have the scale",
            "FULLY_CONNECTED",
            codes(1, 4),
            codes(1, 4),
            Operand(np.int32([1]), scale=1.0),
            to=codes(1),
        ),
    ],
)
def test_a_form_without_a_right_answer_is_refused(load, content, message):
    with pytest.raises(ModelError, match=message):
        load(content).bind(cpu)


def test_inputs_without_names_stay_apart(load):
    def strip(model):
        for tensor in model.subgraphs[0].tensors:
            tensor.name = None

    model = load(one_operator("SUB", [POSITIVE, POSITIVE], [result()], edit=strip))
    bound = model.bind(cpu, {model.inputs[1]: (1, 5)})
    assert_array_equal(
        bound(POSITIVE.array, POSITIVE.array[:1])[0], POSITIVE.array - POSITIVE.array[0]
    )


def test_damage_raises_nothing_but_model_errors(load):
    rng, refused = random.Random(0), 0
    for case in CASES:
        content = one_operator(*case.values[:4], **case.values[4])
        for _ in range(4):
            damaged = bytearray(content)
            damaged[rng.randrange(len(damaged))] ^= 1 << rng.randrange(8)
            try:
                assert load(damaged).graph
            except ModelError:
                refused += 1
    assert refused > len(CASES) // 2


@pytest.mark.parametrize("kind", [KeyError, TypeError, ValueError, MemoryError, DeviceError])
def test_other_failures_are_not_blamed_on_the_model(load, monkeypatch, kind):
    def convert(call):
        raise kind

    monkeypatch.setitem(reader.CONVERTERS, "FULLY_CONNECTED", convert)
    with pytest.raises(kind) as caught:
        load(product()).bind(cpu)
    assert caught.type is kind
