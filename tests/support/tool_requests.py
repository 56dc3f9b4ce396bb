"""Two tools, a parsed call of the first, and the request fields that ask for calls."""

PLACE = {"type": "object", "properties": {"city": {"$ref": "#/$defs/City"}}, "required": ["city"]}
PLACE |= {"$defs": {"City": {"enum": ["Oslo", "Lima"]}}, "additionalProperties": False}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PLACE}},
    {"type": "function", "function": {"name": 'say "now"', "description": "The time."}},
]
CALLED = ("weather", {"city": "Oslo"})
NAMED = {"type": "function", "function": {"name": "weather"}}
OR_JSON = {"response_format": {"type": "json_object"}}
REQUIRED = {"tool_choice": "required"}
STRICT = {
    "tools": [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}, TOOLS[1]]
}
