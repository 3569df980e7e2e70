"""Times four requests on four rank-16 adapters beside four on their base, in alternating rounds."""

import argparse
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import gguf
import numpy as np
import ollama
from picture_race import start

_RANK, _REPLY = 16, 64
# With draft tokens, the rate would depend on what each model happens to write.
_OPTIONS = {"num_predict": _REPLY, "temperature": 1, "draft_num_predict": 0}


def _write_adapter(base: gguf.GGUFReader, path: Path, seed: int) -> None:
    """It changes every matrix of every layer."""
    generator = np.random.default_rng(seed)
    writer = gguf.GGUFWriter(path, base.fields["general.architecture"].contents())
    writer.add_type(gguf.GGUFType.ADAPTER)
    for tensor in base.tensors:
        if tensor.name.startswith("blk.") and len(tensor.shape) == 2:
            columns, rows = map(int, tensor.shape)
            for part, shape in ("a", (_RANK, columns)), ("b", (rows, _RANK)):
                matrix = generator.normal(0, 0.005, shape).astype(np.float16)
                writer.add_tensor(f"{tensor.name}.lora_{part}", matrix)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _rate(client: ollama.Client, models: list[str]) -> float:
    """A round in which a reply ends early had a smaller batch, and is run again."""

    def tokens(model: str) -> int:
        prompt = f"Tale {random.randrange(1000, 9999)}, a long one. Once upon a time, there was"
        return client.generate(model, prompt, raw=True, options=_OPTIONS).eval_count or 0

    while True:
        began = time.perf_counter()
        with ThreadPoolExecutor(len(models)) as pool:
            if (total := sum(pool.map(tokens, models))) == _REPLY * len(models):
                return total / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    cases = {"base": ["base"] * 4, "adapters": [f"tuned{n}" for n in range(4)]}
    with ExitStack() as stack:
        client = start(f"{sys.executable} -m wherry serve", stack)
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "adapter.gguf")
        client.create("base", files={"base.gguf": client.create_blob(arguments.model)})
        for seed, name in enumerate(cases["adapters"]):
            _write_adapter(gguf.GGUFReader(arguments.model), path, seed)
            client.create(name, from_="base", adapters={path.name: client.create_blob(path)})
        rounds = [
            [_rate(client, models) for models in cases.values()]
            for _ in range(arguments.rounds + 1)
        ][1:]
    base, tuned = map(statistics.median, zip(*rounds, strict=True))
    print(f"base {base:.1f} tokens/s, adapters {tuned:.1f}: {tuned / base:.0%}")


if __name__ == "__main__":
    main()
