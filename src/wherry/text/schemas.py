"""Looks into a tool's JSON schema, for the formats that do not write arguments as JSON."""

from wherry.protocol.messages import Json

# The keywords that hold schemas by name, and those that hold one or a list of them.
NAMING_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")
NESTING_KEYWORDS = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_TYPES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
# Any other keyword only describes.
_CONSTRAINTS = {
    *("$ref", "allOf", "anyOf", "oneOf", "not", "if", "type", "enum", "const"),
    *("format", "pattern", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"),
    *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
    *("minProperties", "maxProperties", "dependentRequired", "dependentSchemas", "dependencies"),
    *("unevaluatedItems", "unevaluatedProperties"),
}


def type_of(value: object) -> str:
    return _TYPES[type(value)]


def has_only(schema: Json, *keywords: str) -> bool:
    return schema.keys() & _CONSTRAINTS <= set(keywords)


def branches(schema: object, root: Json) -> list[Json]:
    """Schemas of which a value must fit any one, with references and unions opened."""
    found: list[Json] = []
    waiting, seen = [schema], set()
    while waiting:
        if id(node := waiting.pop()) in seen:
            continue
        seen.add(id(node))
        if not isinstance(node, dict):
            found.append({"not": {}} if node is False else {})
        elif parts := _parts(node, root):
            waiting += reversed(parts)
        else:
            found.append(node)
    return found


def _parts(schema: Json, root: Json) -> list[object]:
    match schema:
        case {"anyOf": [*parts]} if has_only(schema, "anyOf"):
            return parts
        case {"allOf": [part]} if has_only(schema, "allOf"):
            return [part]
        case {"$ref": path} if has_only(schema, "$ref"):
            return [] if (target := resolved(path, root)) is None else [target]
    return []


def resolved(path: object, root: Json) -> object:
    """The schema that a reference points to, or None."""
    if not isinstance(path, str) or not path.startswith("#"):
        return None
    target: object = root
    for key in path.split("/")[1:]:
        target = target.get(key) if isinstance(target, dict) else None
    return target


def choices(branch: Json) -> list[object] | None:
    listed = [branch["const"]] if "const" in branch else branch.get("enum")
    return listed if isinstance(listed, list) else None


def types(*alternatives: Json) -> set[str]:
    """An integer counts as a number."""
    found: set[str] = set()
    for branch in alternatives:
        named = branch.get("type") or list(_TYPES.values())
        names = map(str, named if isinstance(named, list) else [named])
        allowed = {"number" if name == "integer" else name for name in names}
        listed = choices(branch)
        found |= allowed if listed is None else allowed & set(map(type_of, listed))
    return found


def is_plain_text(*alternatives: Json) -> bool:
    """True if a value is a string or null that a grammar can spell without JSON's quoting."""
    simple = (has_only(b, "type", "enum", "const", "minLength", "maxLength") for b in alternatives)
    return all(simple) and types(*alternatives) <= {"string", "null"}


def properties(branch: Json) -> Json:
    listed = branch.get("properties")
    return listed if isinstance(listed, dict) else {}


def required(branch: Json) -> list[str]:
    listed = branch.get("required")
    return list(map(str, listed)) if isinstance(listed, list) else []


def object_forms(branch: Json, root: Json) -> list[Json]:
    """Plain objects with the members that a schema spreads over its parts, one for each choice."""

    def listed(keyword: str) -> list[object]:
        return parts if isinstance(parts := branch.get(keyword), list) else []

    always = [*listed("allOf"), *([{"$ref": branch["$ref"]}] if "$ref" in branch else [])]
    common = [branch, *(found[0] for part in always if len(found := branches(part, root)) == 1)]
    alternatives = listed("anyOf") or listed("oneOf") or [{}]
    return [
        {
            "properties": {k: v for part in (option, *common) for k, v in properties(part).items()},
            "required": [key for part in (option, *common) for key in required(part)],
            "additionalProperties": branch.get("additionalProperties", True),
        }
        for option in branches({"anyOf": alternatives}, root)
    ]


def with_integers(value: object, path: list[str | None], root: Json) -> object:
    """The value with 5.0 as 5 where the schema asks for an integer. In a path, None is an item."""
    if isinstance(value, dict):
        return {key: with_integers(item, [*path, key], root) for key, item in value.items()}
    if isinstance(value, list):
        return [with_integers(item, [*path, None], root) for item in value]
    if not (isinstance(value, float) and value.is_integer()):
        return value
    found = branches(root, root)
    for key in path:
        if key is None:
            inner = [branch.get("items") for branch in found]
        else:
            forms = (form for branch in found for form in object_forms(branch, root))
            inner = [form["properties"].get(key, form["additionalProperties"]) for form in forms]
        found = branches({"anyOf": inner}, root)
    named = (branch.get("type") for branch in found)
    is_integer = any("integer" in (kind if isinstance(kind, list) else [kind]) for kind in named)
    return int(value) if is_integer else value
