"""Messages of the Open Inference Protocol (KServe V2), and their conversion to and from tables.

Inference requests and responses are decoded and encoded with msgspec, for speed. The pydantic
models serve the metadata routes and the OpenAPI document.
"""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any, Literal, get_args

import msgspec
import numpy as np
from pydantic import BaseModel

from picket.app.registry.cache import ServedModel
from picket.app.schemas.results import round_scores
from picket.training.core.errors import InputError, LimitError
from picket.training.data.schema import KDD_SCHEMA, Feature, build_example_record
from picket.training.data.table import Table
from picket.training.data.verdicts import Detector, Verdicts
from picket.training.tabular.records import MAX_RECORDS

MAX_TENSOR_COUNT = 10_000
STRING_LENGTH_PREFIX_BYTES = 4
NESTED_ARRAY_PATTERN = re.compile(rb"\[\s*\[")

Datatype = Literal[
    "BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64",
    "FP16", "FP32", "FP64", "BYTES",
]  # fmt: skip
NonNegativeInt64 = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
TensorValue = float | int | str | bool | None


class InputParameters(msgspec.Struct):
    binary_data_size: NonNegativeInt64 | None = None


class RequestInput(msgspec.Struct, gc=False):
    name: str
    shape: Annotated[list[NonNegativeInt64], msgspec.Meta(min_length=1, max_length=2)]
    datatype: Datatype
    data: msgspec.Raw = msgspec.Raw(b"null")
    """Decoded one tensor at a time, so that other threads can take the GIL in between."""
    parameters: InputParameters | None = None


class RequestOutput(msgspec.Struct):
    name: str


class RequestParameters(msgspec.Struct):
    detector: Detector = "fused"


class InferenceRequest(msgspec.Struct):
    inputs: Annotated[list[RequestInput], msgspec.Meta(min_length=1, max_length=MAX_TENSOR_COUNT)]
    id: str | None = None
    parameters: RequestParameters | None = None
    outputs: Annotated[list[RequestOutput], msgspec.Meta(max_length=MAX_TENSOR_COUNT)] | None = None


class ResponseOutput(msgspec.Struct, gc=False):
    name: str
    datatype: str
    shape: tuple[int]
    data: list[Any]


class ServerHealth(BaseModel):
    live: bool = True
    ready: bool = True


class ServerMetadata(BaseModel):
    name: str
    version: str
    extensions: list[str]


class ModelReadiness(BaseModel):
    name: str
    ready: bool = True


class TensorMetadata(BaseModel):
    name: str
    datatype: str
    shape: list[int]


class ModelMetadata(BaseModel):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class OutputTensor(TensorMetadata):
    data: list[str | bool | float]


class InferenceResponse(BaseModel):
    model_name: str
    model_version: str
    id: str
    parameters: dict[str, str]
    outputs: list[OutputTensor]


_decode_envelope = msgspec.json.Decoder(InferenceRequest).decode
_decode_flat_array = msgspec.json.Decoder(list[TensorValue]).decode
_decode_nested_array = msgspec.json.Decoder(list[list[TensorValue]]).decode
_encode_json = msgspec.json.Encoder().encode


def decode_request(
    served_model: ServedModel, body: bytes, json_length: int | None
) -> tuple[InferenceRequest, Table]:
    """Decode an inference request and convert its input tensors to a table.

    The inputs are one tensor of shape [n_rows] or [n_rows, 1] per feature, or a single matrix of
    shape [n_rows, n_features]. A BYTES tensor may contain numbers as text.

    Args:
        served_model: The model whose schema the values must satisfy.
        body: The request body.
        json_length: The number of bytes of JSON, if binary tensor data follows it.
    """
    request, binary_data = _split_body(body, json_length)
    row_count = request.inputs[0].shape[0]
    if row_count > MAX_RECORDS:
        raise _build_record_limit_error(request.inputs[0])
    decoder, features = served_model.decoder, served_model.model.schema.features
    columns: dict[str, list[Any]] = {}
    text_names = set()
    for tensor in request.inputs:
        size = tensor.parameters.binary_data_size if tensor.parameters else None
        try:
            if size is None:
                values = _decode_json_values(tensor)
            else:
                values = _decode_binary_values(tensor.datatype, binary_data[:size])
                binary_data = binary_data[size:]
        except ValueError as error:
            message = f"input {tensor.name!r} has invalid data: {error}"
            raise InputError(message, code="invalid_tensor_data", input=tensor.name) from None
        if len(request.inputs) == 1 and len(tensor.shape) == 2 and tensor.shape[1] > 1:
            return request, decoder.decode_rows(_split_matrix_rows(tensor, values, features))
        if len(values) != row_count or tensor.shape not in ([row_count], [row_count, 1]):
            raise _build_shape_error(tensor, len(values), [row_count])
        if tensor.name in columns:
            message = f"input {tensor.name!r} occurs twice"
            raise InputError(message, code="duplicate_input", input=tensor.name)
        columns[tensor.name] = values
        if tensor.datatype == "BYTES":
            text_names.add(tensor.name)
    for feature in features:
        if feature.name in text_names and feature.kind == "number":
            columns[feature.name] = list(map(_parse_number, columns[feature.name]))
    return request, decoder.decode_columns(columns)


def _split_body(body: bytes, json_length: int | None) -> tuple[InferenceRequest, memoryview]:
    """Return the decoded JSON part of `body` and the binary data that follows it."""
    try:
        request = _decode_envelope(body[:json_length])
    except (ValueError, RecursionError) as error:
        # Triton's client leaves a stale length in a reused `headers` dict, so retry without it.
        if json_length is not None:
            with suppress(InputError):
                return _split_body(body, None)
        message = f"request body is not an inference request: {error}"
        raise InputError(message, code="invalid_inference_request") from None
    return request, memoryview(body)[len(body) if json_length is None else json_length :]


def _build_record_limit_error(tensor: RequestInput) -> LimitError:
    message = f"input {tensor.name!r} exceeds the limit of {MAX_RECORDS:,} records"
    return LimitError(message, code="too_many_records", limit=MAX_RECORDS)


def _build_shape_error(tensor: RequestInput, value_count: int, shape: list[int]) -> InputError:
    return InputError(
        f"input {tensor.name!r} has shape {tensor.shape} and {value_count} values; "
        f"expected shape {shape} and {math.prod(shape)} values",
        code="shape_mismatch",
        input=tensor.name,
        value_count=value_count,
        expected_shape=shape,
    )


def _split_matrix_rows(
    tensor: RequestInput, values: list[Any], features: Sequence[Feature]
) -> Iterator[list[Any]]:
    row_count, width = tensor.shape
    if len(values) != row_count * width:
        raise _build_shape_error(tensor, len(values), tensor.shape)
    if tensor.datatype == "BYTES":
        for index, feature in enumerate(features[:width]):
            if feature.kind == "number":
                values[index::width] = map(_parse_number, values[index::width])
    return (values[start : start + width] for start in range(0, len(values), width))


def _parse_number(value: TensorValue) -> TensorValue:
    """Convert numeric text to a float and "" to None. The record decoder reports other text."""
    if not isinstance(value, str):
        return value
    try:
        return msgspec.convert(value, float, strict=False) if value else None
    except msgspec.ValidationError:
        return value


def _decode_json_values(tensor: RequestInput) -> list[Any]:
    """Return the values of a flat or nested JSON array, in row-major order."""
    if not NESTED_ARRAY_PATTERN.match(tensor.data):
        return _decode_flat_array(tensor.data)
    # Decoding millions of short lists would take many times the memory of the body.
    if bytes(tensor.data).count(b"[") > 2 * MAX_RECORDS:
        raise _build_record_limit_error(tensor)
    rows = _decode_nested_array(tensor.data)
    if set(map(len, rows)) != {tensor.shape[-1]}:
        raise ValueError(f"the row lengths do not match shape {tensor.shape}")
    return [value for row in rows for value in row]


def _decode_binary_values(datatype: Datatype, data: memoryview) -> list[Any]:
    """Decode little-endian numbers or length-prefixed UTF-8 strings. NaN becomes None (missing)."""
    if datatype != "BYTES":
        dtype = np.dtype(datatype.lower().replace("fp", "float")).newbyteorder("<")
        values: list[Any] = np.frombuffer(data, dtype).tolist()
        if dtype.kind == "f":
            return [None if value != value else value for value in values]
        return values
    strings, end = [], 0
    while end < len(data):
        start = end + STRING_LENGTH_PREFIX_BYTES
        end = start + int.from_bytes(data[end:start], "little")
        if end > len(data):
            raise ValueError(f"a string ends at byte {end} of {len(data)}")
        strings.append(str(data[start:end], "utf-8"))
    return strings


@lru_cache(maxsize=64)
def get_output_datatypes(classes: tuple[str, ...]) -> dict[str, str]:
    """Return the datatype of each output tensor by name, in response order."""
    score_names = [*(f"score_{name}" for name in classes), "novelty", "suspicion"]
    score_datatypes = dict.fromkeys(score_names, "FP32")
    return {"label": "BYTES", "attack": "BOOL", "overruled": "BOOL"} | score_datatypes


def encode_response(
    served_model: ServedModel,
    request: InferenceRequest,
    verdicts: Verdicts,
    warnings: tuple[str, ...],
) -> bytes:
    """Return the JSON response, with the requested outputs (default: all) of shape [n_rows]."""
    labels = verdicts.labels.tolist()
    columns: list[list[Any]] = [
        list(map(verdicts.classes.__getitem__, labels)),
        list(map(bool, labels)),
        verdicts.overruled.tolist(),
        *round_scores(verdicts).tolist(),
    ]
    datatypes = get_output_datatypes(verdicts.classes)
    shapes = [(len(labels),)] * len(datatypes)
    outputs = list(map(ResponseOutput, datatypes, datatypes.values(), shapes, columns, strict=True))
    if request.outputs:
        outputs_by_name = dict(zip(datatypes, outputs, strict=True))
        requested_names = dict.fromkeys(output.name for output in request.outputs)
        for name in requested_names:
            if name not in datatypes:
                message = f"unknown output {name!r}; expected one of {', '.join(datatypes)}"
                raise InputError(message, code="unknown_output", output=name)
        outputs = [outputs_by_name[name] for name in requested_names]
    return _encode_json(
        {
            "model_name": served_model.name,
            "model_version": str(served_model.version),
            "id": request.id or "",
            "parameters": {"warnings": " ".join(warnings)} if warnings else {},
            "outputs": outputs,
        }
    )


def describe_request_body() -> dict[str, Any]:
    """Return the OpenAPI request body of an inference request, with a KDD record as example."""

    def describe_object(required: list[str], **properties: Any) -> dict[str, Any]:
        return {"type": "object", "required": required, "properties": properties}

    def describe_array(items: dict[str, Any]) -> dict[str, Any]:
        return {"type": "array", "items": items}

    string = {"type": "string"}
    tensor = describe_object(
        ["name", "shape", "datatype", "data"],
        name=string,
        shape=describe_array({"type": "integer", "minimum": 0}),
        datatype={"enum": list(get_args(Datatype))},
        data=describe_array({}),
    )
    schema = describe_object(
        ["inputs"],
        id=string,
        parameters=describe_object([], detector={"enum": list(get_args(Detector))}),
        inputs=describe_array(tensor),
        outputs=describe_array(describe_object(["name"], name=string)),
    )
    inputs = []
    for name, value in build_example_record(KDD_SCHEMA).items():
        datatype = "BYTES" if isinstance(value, str) else "FP64"
        inputs.append({"name": name, "shape": [1], "datatype": datatype, "data": [value]})
    content = {"application/json": {"schema": schema, "example": {"inputs": inputs}}}
    return {"required": True, "content": content}
