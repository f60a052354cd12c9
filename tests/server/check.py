"""Checks the example `serve` with OpenAI's own client, on SmolLM2 and on scripted models.

Usage: `python tests/server/check.py PATH_OF_SERVE`, on Linux, with openai, jsonschema, numpy and safetensors.
The expected answers are those of transformers, from `tests/fixtures/make_server.py`.
"""

import sys
from pathlib import Path

import on_scripted
import on_smollm2

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    on_scripted.check(Path(sys.argv[1]).resolve())
    on_smollm2.check(Path(sys.argv[1]).resolve())
