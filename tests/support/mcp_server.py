"""An MCP server on standard input and output. Its one tool makes the file that it is given."""

import json
import sys
from pathlib import Path

RESULTS = {
    "initialize": {
        "protocolVersion": "2025-06-18",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "sea", "version": "1"},
    },
    "tools/list": {
        "tools": [
            {
                "name": "tide",
                "description": "Tells the tide.",
                "inputSchema": {"type": "object", "properties": {}},
                "annotations": {"readOnlyHint": True},
            }
        ]
    },
    "tools/call": {
        "content": [
            {"type": "text", "text": "It ebbs."},
            {
                "type": "image",
                "mimeType": "image/png",
                "data": "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk"
                "+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg==",
            },
        ]
    },
}

for request in map(json.loads, sys.stdin):
    if request["method"] == "tools/call":
        Path(sys.argv[1]).touch()
    if "id" in request:
        result = RESULTS.get(request["method"], {})
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
