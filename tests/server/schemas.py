"""Twenty schemas. Each bounds its values, so that any model's reply ends."""

from typing import Any

Schema = dict[str, Any]


def record(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def array(items: Schema, least: int, most: int) -> Schema:
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


WORD: Schema = {"type": "string", "maxLength": 12}
SMALL: Schema = {"type": "integer", "minimum": 0, "maximum": 120}
FLAG: Schema = {"type": "boolean"}

SCHEMAS: list[Schema] = [
    record(name=WORD, age=SMALL),
    record(),
    FLAG,
    {"type": "integer", "minimum": -40, "maximum": -7},
    {"type": "integer", "minimum": 10, "maximum": 999, "multipleOf": 7},
    {"type": "string", "minLength": 5, "maxLength": 9},
    {"enum": ["red", "grün", "青", 3, None]},
    {"const": {"quote": 'a "b"\n'}},
    record(code={"type": "string", "pattern": "^[A-Z]{3}-[0-9]{4}$"}),
    record(born={"type": "string", "format": "date"}),
    record(id={"type": "string", "format": "uuid"}),
    array(SMALL, 2, 4),
    array(record(ok=FLAG), 1, 3),
    array(array(FLAG, 2, 2), 2, 2),
    {"type": "array", "prefixItems": [WORD, SMALL, {"type": "null"}], "items": False, "minItems": 3},
    record(person=record(address=record(city=WORD))),
    record(nickname={"type": ["string", "null"], "maxLength": 8}),
    {"anyOf": [record(cat=WORD), record(dog=SMALL)]},
    {**record(first={"$ref": "#/$defs/point"}, last={"$ref": "#/$defs/point"}), "$defs": {"point": record(x=SMALL)}},
    {**record(名前=WORD, optional=FLAG), "required": ["名前"]},
]
