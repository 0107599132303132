"""The run spec's JSON Schema, with which an editor completes and checks spec files."""

from typing import Any

from .spec import RunSpec


def json_schema() -> dict[str, Any]:
    schema = RunSpec.model_json_schema()
    schema["properties"]["$schema"] = {"type": "string"}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
