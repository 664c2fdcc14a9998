"""The part of TFLite's schema.fbs that the importer knows."""

from typing import NamedTuple


class Field(NamedTuple):
    slot: int
    type: str
    default: int


# Each table's fields in the order of their slots, as name:type or name:type=default. A type is a
# letter of the struct module, "text", "union" or a table, and is in brackets for a vector.
# A field of type "-" cannot affect a result, and is the only kind that may go unread.
_WINDOW = "padding:b stride_w:i stride_h:i"
_FUSED = "fused_activation_function:b"
_DILATION = "dilation_w_factor:i=1 dilation_h_factor:i=1"
_CELL = f"{_FUSED} cell_clip:f proj_clip:f"
_ASYMMETRIC = "asymmetric_quantize_inputs:?"
_TABLES = {
    "Model": "version:I operator_codes:[OperatorCode] subgraphs:[SubGraph] description:- "
    "buffers:[Buffer] metadata_buffer:- metadata:- signature_defs:[SignatureDef] "
    "external_buffer_groups:[I] external_buffers:[I]",
    "OperatorCode": "deprecated_builtin_code:b custom_code:text version:i=1 builtin_code:i",
    "SubGraph": "tensors:[Tensor] inputs:[i] outputs:[i] operators:[Operator] name:- "
    "debug_metadata_index:-",
    "SignatureDef": "inputs:[TensorMap] outputs:[TensorMap] signature_key:text deprecated_tag:- "
    "subgraph_index:I",
    "TensorMap": "name:text tensor_index:I",
    "SparsityParameters": "traversal_order:[i] block_map:[i] dim_metadata:[DimensionMetadata]",
    "DimensionMetadata": "format:b dense_size:i array_segments_type:B array_segments:union "
    "array_indices_type:B array_indices:union",
    "Int32Vector": "values:[i]",
    "Uint16Vector": "values:[H]",
    "Uint8Vector": "values:[B]",
    "Buffer": "data:[B] offset:Q size:Q",
    "Tensor": "shape:[i] type:b buffer:I name:text quantization:QuantizationParameters "
    "is_variable:? sparsity:SparsityParameters shape_signature:- has_rank:- variant_tensors:[I] "
    "external_buffer:I",
    "QuantizationParameters": "min:- max:- scale:[f] zero_point:[q] details_type:B details:union "
    "quantized_dimension:i",
    "BlockwiseQuantization": "scales:i zero_points:i block_size:i block_shape:[i]",
    "Operator": "opcode_index:I inputs:[i] outputs:[i] builtin_options_type:B "
    "builtin_options:union custom_options:[B] custom_options_format:b "
    "mutating_variable_inputs:[?] intermediates:[i] large_custom_options_offset:Q "
    "large_custom_options_size:Q builtin_options_2_type:B builtin_options_2:union "
    "debug_metadata_index:-",
    # With pot_scale_int16, LiteRT may take a shortcut to the same real value.
    "AddOptions": f"{_FUSED} pot_scale_int16:-",
    "ArgMaxOptions": "output_type:b",
    "ArgMinOptions": "output_type:b",
    # Float activations are never quantized on the fly here, symmetrically or otherwise.
    "BatchMatMulOptions": "adj_x:? adj_y:? asymmetric_quantize_inputs:-",
    "BidirectionalSequenceLSTMOptions": f"{_CELL} merge_outputs:? time_major:?=1 {_ASYMMETRIC}",
    "BidirectionalSequenceRNNOptions": f"time_major:? {_FUSED} merge_outputs:? {_ASYMMETRIC}",
    "CallOnceOptions": "init_subgraph_index:i",
    "Conv3DOptions": f"padding:b stride_d:i stride_w:i stride_h:i {_FUSED} "
    f"dilation_d_factor:i=1 {_DILATION}",
    "IfOptions": "then_subgraph_index:i else_subgraph_index:i",
    "LSTMOptions": f"{_CELL} kernel_type:b {_ASYMMETRIC}",
    "RNNOptions": f"{_FUSED} {_ASYMMETRIC}",
    "SequenceRNNOptions": f"time_major:? {_FUSED} {_ASYMMETRIC}",
    "SVDFOptions": f"rank:i {_FUSED} {_ASYMMETRIC}",
    "UnidirectionalSequenceLSTMOptions": f"{_CELL} time_major:? {_ASYMMETRIC} "
    "diagonal_recurrent_tensors:?",
    "VarHandleOptions": "container:text shared_name:text",
    "WhileOptions": "cond_subgraph_index:i body_subgraph_index:i",
    "CastOptions": "in_data_type:b out_data_type:b",
    "ConcatenationOptions": f"axis:i {_FUSED}",
    "Conv2DOptions": f"{_WINDOW} {_FUSED} {_DILATION} quantized_bias_type:b",
    "CumsumOptions": "exclusive:? reverse:?",
    "DepthToSpaceOptions": "block_size:i",
    # The schema calls depth_multiplier redundant. LiteRT takes it from the shapes, too.
    "DepthwiseConv2DOptions": f"{_WINDOW} depth_multiplier:- {_FUSED} {_DILATION}",
    "DivOptions": _FUSED,
    "FullyConnectedOptions": f"{_FUSED} weights_format:b keep_num_dims:? "
    "asymmetric_quantize_inputs:? quantized_bias_type:b quant_spec:[B]",
    "GatherOptions": "axis:i batch_dims:i",
    "GeluOptions": "approximate:?",
    "L2NormOptions": _FUSED,
    "LeakyReluOptions": "alpha:f",
    "LocalResponseNormalizationOptions": "radius:i bias:f alpha:f beta:f",
    "MirrorPadOptions": "mode:b",
    "MulOptions": _FUSED,
    "OneHotOptions": "axis:i",
    "PackOptions": "values_count:i axis:i",
    "Pool2DOptions": f"{_WINDOW} filter_width:i filter_height:i {_FUSED}",
    "ReducerOptions": "keep_dims:?",
    "ReshapeOptions": "new_shape:[i]",
    "ResizeBilinearOptions": "new_height:i new_width:i align_corners:? half_pixel_centers:?",
    "ResizeNearestNeighborOptions": "align_corners:? half_pixel_centers:?",
    "ShapeOptions": "out_type:b",
    "SoftmaxOptions": "beta:f",
    "SpaceToDepthOptions": "block_size:i",
    "SplitOptions": "num_splits:i",
    "SplitVOptions": "num_splits:i",
    "SqueezeOptions": "squeeze_dims:[i]",
    "StridedSliceOptions": "begin_mask:i end_mask:i ellipsis_mask:i new_axis_mask:i "
    "shrink_axis_mask:i offset:?",
    "SubOptions": f"{_FUSED} pot_scale_int16:-",
    "TransposeConvOptions": f"{_WINDOW} {_FUSED} quantized_bias_type:b",
    "UnpackOptions": "num:i axis:i",
}


def _fields(text: str) -> dict[str, Field]:
    parts = ([*field.replace("=", ":").split(":"), "0"] for field in text.split())
    return {x[0]: Field(slot, x[1], int(x[2])) for slot, x in enumerate(parts)}


TABLES = {name: _fields(text) for name, text in _TABLES.items()}

# An operator's table is named after it, as BATCH_MATMUL's is, unless it is listed here.
_OPTIONS = {name.upper(): name for name in TABLES}
_SHARED_OPTIONS = {
    **dict.fromkeys(("AVERAGE_POOL_2D", "L2_POOL_2D", "MAX_POOL_2D"), "Pool2DOptions"),
    **dict.fromkeys(("MEAN", "SUM"), "ReducerOptions"),
    **{f"REDUCE_{kind}": "ReducerOptions" for kind in ("ALL", "ANY", "MAX", "MIN", "PROD")},
    "L2_NORMALIZATION": "L2NormOptions",
    "UNIDIRECTIONAL_SEQUENCE_RNN": "SequenceRNNOptions",
}


def options_of(operator: str) -> str | None:
    """The name of a built-in operator's options table, if that has any field."""
    return _SHARED_OPTIONS.get(operator, _OPTIONS.get(f"{operator.replace('_', '')}OPTIONS"))


# The newest version of each operator in LiteRT 2.4, where that is not 1. A later one may mean
# something else by the same fields.
_VERSIONS = {
    2: "COS DEPTH_TO_SPACE DIV EXP FLOOR_MOD L2_NORMALIZATION LEAKY_RELU LESS_EQUAL LOG "
    "LOG_SOFTMAX RANGE REDUCE_PROD SELECT_V2 SIGN SIN SPACE_TO_DEPTH SQRT SQUARED_DIFFERENCE "
    "SQUEEZE SUM WHERE",
    3: "ARG_MAX ARG_MIN AVERAGE_POOL_2D FLOOR_DIV GELU GREATER GREATER_EQUAL LESS LOGISTIC "
    "MAX_POOL_2D MEAN MIRROR_PAD REDUCE_MAX REDUCE_MIN RELU RELU6 RSQRT SPLIT_V TANH TILE TOPK_V2 "
    "BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN RNN UNIDIRECTIONAL_SEQUENCE_RNN",
    4: "BATCH_TO_SPACE_ND MAXIMUM MINIMUM NOT_EQUAL RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR "
    "REVERSE_V2 SELECT SOFTMAX SPACE_TO_BATCH_ND LSTM SVDF "
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
    5: "ABS BATCH_MATMUL BROADCAST_TO EQUAL FILL PACK SPLIT SUB TRANSPOSE_CONV",
    6: "ADD EMBEDDING_LOOKUP GATHER_ND PAD PADV2 QUANTIZE UNPACK",
    7: "CONCATENATION DEPTHWISE_CONV_2D",
    8: "CONV_2D GATHER MUL SLICE STRIDED_SLICE",
    9: "TRANSPOSE",
    10: "CAST DEQUANTIZE",
    17: "FULLY_CONNECTED",
}
NEWEST_VERSIONS = {name: version for version, names in _VERSIONS.items() for name in names.split()}
