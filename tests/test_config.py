import math
import os
import re
import struct
from pathlib import Path

import pytest

import wherry
from wherry.backends.cpu.tuning import thread_counts
from wherry.config import ClientConfig, Config, EngineConfig
from wherry.errors import RequestError, WherryError
from wherry.protocol.options import resolve_options
from wherry.system import cores, machine
from wherry.system.platforms.windows import top_class_cores
from wherry.units import parse_keep_alive, parse_size


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        *((value, math.inf) for value in ("-1", -1, "-3m", 1e30, "1e999")),
        *((value, 0) for value in ("0", 0, "0s")),
        *(("1h30m", 5400), (0.5, 0.5), ("1.5h", 5400), ("300", 300), ("250ms", 0.25)),
    ],
)
def test_keep_alive(value, seconds):
    assert parse_keep_alive(value) == seconds


@pytest.mark.parametrize("value", ["", "soon", "5 m", "1d", "m"])
def test_a_text_that_is_no_duration(value):
    with pytest.raises(RequestError, match="not a duration"):
        parse_keep_alive(value)


def test_sizes():
    assert [parse_size(text) for text in ("512", "1.5GB", "2 GiB", "3m")] == [
        512,
        1.5e9,
        2**31,
        3e6,
    ]


@pytest.mark.parametrize(
    ("host", "url"),
    [
        ("", "http://127.0.0.1:11434"),
        (' "0.0.0.0" ', "http://127.0.0.1:11434"),
        (":8080", "http://127.0.0.1:8080"),
        ("box:1/ai/", "http://box:1/ai"),
        ("https://box", "https://box:443"),
        ("HTTPS://Box", "https://box:443"),
        ("::1", "http://[::1]:11434"),
        ("[::]:9", "http://[::1]:9"),
    ],
)
def test_host(host, url):
    assert ClientConfig.from_env({"OLLAMA_HOST": host}).address.url == url


@pytest.mark.parametrize(
    ("name", "value", "clue"),
    [("HOST", "htps://box", "neither http"), ("MODELS", "~models", "~/models")],
)
def test_a_slip_in_a_scheme_or_a_path_is_named(name, value, clue):
    with pytest.raises(WherryError, match=f"WHERRY_{name}.*{clue}"):
        Config.from_env({f"WHERRY_{name}": value})


def test_our_variable_wins_and_a_wrong_one_is_named():
    with pytest.raises(WherryError, match="OLLAMA_MAX_QUEUE"):
        Config.from_env(env := {"OLLAMA_MAX_QUEUE": "many"})
    assert Config.from_env(env | {"WHERRY_MAX_QUEUE": "7"}).hosting.max_queue == 7


def test_a_servers_wrong_setting_stops_neither_a_client_nor_the_library():
    env = {"OLLAMA_MAX_QUEUE": "many", "WHERRY_TLS_CERT": "alone.pem", "OLLAMA_NUM_PARALLEL": "3"}
    assert ClientConfig.from_env(env).address.port == 11434
    assert EngineConfig.from_env(env | {"WHERRY_HOST": "htps://box"}).max_sequences == 3


def test_few_files_touch_the_environment():
    root = Path(wherry.__file__).parent
    texts = {
        path.relative_to(root).as_posix(): path.read_text("utf-8") for path in root.rglob("*.py")
    }
    touching = {name for name, text in texts.items() if re.search(r"\b(environ|getenv)\b", text)}
    # These hand an environment to programs that they start.
    starters = {"hosting/runner_client.py", "cluster/ray_runtime.py", "cli/launch.py"}
    assert touching == {"config.py", *starters}


def test_options_merge_by_key_and_nothing_is_ignored_in_silence():
    options, warnings = resolve_options(
        {"stop": ["a"], "top_k": 3},
        {"stop": ["b"], "top_k": None, "seed": 4.0, "mirostat": 0, "tpo_p": 1},
    )
    assert (options.stop, options.top_k, options.seed) == (("b",), 3, 4)
    assert [warning.split()[1] for warning in warnings] == ["mirostat", "tpo_p"]
    with pytest.raises(RequestError, match="temperature"):
        resolve_options({"temperature": "hot"})


def described_machine(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("files", "count"),
    [
        ({}, 8),
        (
            {
                f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": str(n // 2)
                for n in range(8)
            },
            4,
        ),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "100000 100000"}, 1),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "250000 100000"}, 2),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, 8),
        (
            {
                "proc/self/cgroup": "4:cpu,cpuacct:/",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            1,
        ),
    ],
)
def test_threads_follow_affinity_physical_cores_and_quota(files, count, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert cores.cores(described_machine(tmp_path, files)).physical == count


def topology(siblings, capacities=(), atoms=None):
    """The files in which Linux describes a processor."""
    folder = "sys/devices/system/cpu/cpu{}/"
    files = {folder.format(n) + "topology/thread_siblings_list": s for n, s in enumerate(siblings)}
    files |= {folder.format(n) + "cpu_capacity": str(c) for n, c in enumerate(capacities)}
    return files | ({"sys/devices/cpu_atom/cpus": atoms} if atoms else {})


def pairs(count):
    return [f"{n // 2 * 2}-{n // 2 * 2 + 1}" for n in range(2 * count)]


I9_12900K = topology([*pairs(8), *map(str, range(16, 24))], atoms="16-23")


@pytest.mark.parametrize(
    ("files", "allowed", "found", "tried"),
    [
        pytest.param(I9_12900K, range(24), (8, 16, 24), [8, 16, 24], id="Core i9-12900K"),
        pytest.param(I9_12900K, range(16, 24), (8, 8, 8), [8, 4], id="only its efficiency cores"),
        pytest.param(I9_12900K, [0, 1, 2, 20], (2, 3, 4), [3, 2, 4], id="some of each"),
        pytest.param(
            topology([*pairs(2), *map(str, range(4, 12))], atoms="4-11"),
            *(range(12), (2, 10, 12), [10, 2, 12, 5]),
            id="Core i5-1235U",
        ),
        pytest.param(
            topology([f"{n % 16},{n % 16 + 16}" for n in range(32)]),
            *(range(32), (16, 16, 32), [16, 32, 8]),
            id="Ryzen 9 7950X",
        ),
        pytest.param(
            topology(list("01234567"), [414] * 4 + [1024] * 4),
            *(range(8), (4, 8, 8), [4, 8]),
            id="RK3588",
        ),
        pytest.param(
            topology(list("01234567"), [280] * 3 + [855] * 4 + [1024]),
            *(range(8), (5, 8, 8), [5, 8, 4]),
            id="Snapdragon 8 Gen 2",
        ),
        pytest.param(
            topology([str(n) for n in range(64)], [1024] * 64),
            *(range(64), (64, 64, 64), [64, 32]),
            id="Graviton 3",
        ),
    ],
)
def test_kinds_of_cores_are_told_apart(files, allowed, found, tried, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
    assert (counts := cores.cores(described_machine(tmp_path, files))) == found
    assert thread_counts(counts) == tried


def test_windows_classes_of_cores_are_read():
    def core(efficiency_class, has_smt):
        return struct.pack("<IIBB20xH16x", 0, 48, has_smt, efficiency_class, 1)

    assert top_class_cores(core(1, True) * 6 + core(0, False) * 8) == 6
    assert top_class_cores(core(0, True) * 4) == 4


def test_memory_follows_the_cgroup(tmp_path):
    files = {
        "proc/self/cgroup": "0::/",
        "sys/fs/cgroup/memory.max": "5000",
        "sys/fs/cgroup/memory.stat": "anon 1200\nfile 3000",
    }
    assert machine.available_memory(described_machine(tmp_path, files)) == 3800
