"""The JSON of an exported program, as each release since PyTorch 2.1 spells it."""

from typing import Any

TYPES = {
    1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32", 8: "float64",
    10: "complex64", 11: "complex128", 12: "bool", 13: "bfloat16", 28: "uint16", 29: "float8_e4m3fn",
    30: "float8_e5m2", 31: "float8_e4m3fnuz", 32: "float8_e5m2fnuz", 33: "float8_e8m0fnu", 34: "uint32",
    35: "uint64",
}  # fmt: skip


def variant(union: Any) -> tuple[str, Any]:
    """Which of its fields a union has, and the value. Before 2.3 the other fields are there too, as null."""
    ((kind, value),) = ((kind, value) for kind, value in union.items() if value is not None)
    return kind, value


def number(union: Any) -> Any:
    """A size or another number. One that was left free is what it was for the example input."""
    kind, value = variant(union)
    if kind != "as_expr":
        return value
    hint = value["hint"]
    return variant(hint)[1] if isinstance(hint, dict) else hint


def stored_names(signature: Any) -> dict[str, str]:
    """For each input of the graph that is stored, its name in the module."""
    if "input_specs" not in signature:
        return {**signature["inputs_to_parameters"], **signature["inputs_to_buffers"]}
    specs = map(variant, signature["input_specs"])
    stored = ("parameter", "buffer", "tensor_constant")
    return {spec["arg"]["name"]: spec[f"{kind}_name"] for kind, spec in specs if kind in stored}


def outputs(signature: Any) -> list[str]:
    """The tensors that the module returns. The graph's other outputs are new values of its buffers."""
    if "output_specs" not in signature:
        return list(signature["user_outputs"])
    specs = map(variant, signature["output_specs"])
    returned = [variant(spec["arg"]) for kind, spec in specs if kind == "user_output"]
    return [value["name"] for kind, value in returned if kind == "as_tensor"]
