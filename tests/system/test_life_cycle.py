"""What differs most between systems, from the outside. It needs no PyTorch, so Wine runs it too."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from wherry.backends.cpu.commands import Call, CommandList, Count, Work
from wherry.backends.cpu.jit import Compiler
from wherry.backends.cpu.lang import Kernel
from wherry.backends.cpu.processor import chosen_isa
from wherry.backends.cpu.thread_pool import ThreadPool
from wherry.system.native import Memory, Slots

from support.ggufs import scripted_llama
from support.server import WHERRY, Server, is_gone, user, wait_until
from support.stepping import engine_config

ON_WINDOWS = sys.platform == "win32"


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    """A server whose store and cache have spaces and other scripts in their paths."""
    folder = tmp_path_factory.mktemp("odd") / "Mes modèles 模型"
    with Server(folder, WHERRY_CACHE=str(folder / "cache é")) as running:
        yield running


def blobs(server):
    return set((server.folder / "models/blobs").glob("*"))


def test_a_real_model_chats_alone_and_in_a_batch(server, smol):
    question = [user("What is the capital of France?")]
    alone = server.chat(smol, question)
    assert "Paris" in alone["message"]["content"]
    assert alone["prompt_eval_duration"] > 0 and alone["eval_duration"] > 0
    with ThreadPoolExecutor(3) as pool:
        together = pool.map(lambda _: server.chat(smol, question)["message"], range(3))
    assert list(together) == [alone["message"]] * 3
    loaded = server.loaded()[smol]
    assert loaded["size"] > 140e6 and loaded["pid"] in [runner.pid for runner in server.runners]


def test_commands_work_in_an_odd_folder_on_a_console_that_is_not_utf8(odd):
    scripted_llama(odd.folder / "Båt 水.gguf", ["水é"])
    modelfile = f"FROM {odd.folder / 'Båt 水.gguf'}\r\nPARAMETER temperature 0\r\nSYSTEM ü\r\n"
    (odd.folder / "Modelfile").write_bytes(modelfile.encode("utf-16"))
    odd.env["PYTHONIOENCODING"] = "cp437"
    assert odd.cli("create", "boat", cwd=odd.folder).returncode == 0
    assert odd.cli("run", "boat", "*", cwd=odd.folder).stdout.decode() == "水é\n"
    shown = odd.cli("show", "boat", "--modelfile").stdout
    assert "\nSYSTEM ü" in shown.decode()
    (odd.folder / "Again").write_bytes(shown)
    assert odd.cli("create", "again", "-f", odd.folder / "Again").returncode == 0
    assert odd.stored()["again"]["digest"] == odd.stored()["boat"]["digest"]
    assert "水.gguf" in odd.cli("run", f"..{os.sep}水.gguf", "hi").stderr.decode()


def test_a_loaded_model_that_is_deleted_or_replaced_frees_its_disk(odd):
    before, model = blobs(odd), odd.scripted("first")
    weights = odd.blob_of(model)
    assert odd.generate(model)["response"] == "first"
    odd.scripted("second", name=model)
    assert odd.generate(model)["response"] == "second"
    wait_until(lambda: not weights.exists())
    runner = psutil.Process(odd.loaded()[model]["pid"])
    assert odd.cli("rm", model).returncode == 0
    assert blobs(odd) == before and model not in odd.loaded()
    wait_until(lambda: is_gone(runner))


def test_a_hosts_port_is_stored_and_what_windows_cannot_hold_is_refused(odd):
    model = odd.scripted("a")
    odd.http.post("/api/copy", json={"source": model, "destination": "localhost:5000/crew/m"})
    assert odd.generate("localhost:5000/crew/m")["response"] == "a"
    assert "localhost:5000/crew/m" in odd.stored()
    (folder,) = (odd.folder / "models/manifests").glob("localhost*")
    assert folder.name == ("localhost%3A5000" if ON_WINDOWS else "localhost:5000")
    folder.rename(folder.with_name("localhost%3A5000"))
    assert odd.cli("rm", "localhost:5000/crew/m").returncode == 0
    for name in ("c:../x", "c:/a/m", "a\\b", *("nul", "m:con.1", "m.") * ON_WINDOWS):
        assert "invalid model name" in odd.refusal("/api/copy", source=model, destination=name)


def test_a_reader_that_leaves_ends_a_command_quietly(odd):
    command = [*WHERRY, "run", odd.scripted("a ", loops=True), "hi"]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | odd.env, **pipes) as process:
        assert process.stdout.read(2) == b"a "
        process.stdout.close()
        assert process.stderr.read() == b""


def test_a_runner_is_replaced_if_it_dies_and_ends_with_its_server(tmp_path):
    with Server(tmp_path) as server:
        server.generate(model := server.scripted("a"))
        psutil.Process(server.loaded()[model]["pid"]).kill()
        wait_until(lambda: not server.loaded())
        assert server.generate(model)["response"] == "a"
        runner = psutil.Process(server.loaded()[model]["pid"])
        if not ON_WINDOWS:
            assert os.getpgid(runner.pid) != os.getpgid(server.process.pid)
        server.serving.kill()
        wait_until(lambda: is_gone(runner))


@pytest.mark.posix
def test_ctrl_c_ends_the_server_without_a_traceback(tmp_path):
    with Server(tmp_path) as server:
        server.generate(server.scripted("a"))
        server.process.send_signal(signal.SIGINT)
        server.process.wait()
        assert "Traceback" not in server.log


def test_slots_take_memory_only_between_their_use_and_their_discarding():
    def held():
        return psutil.Process().memory_full_info().uss if sys.platform == "darwin" else rss()

    def rss():
        return psutil.Process().memory_info().rss

    size, start = 4 << 20, held()
    slots = Slots(500, size)
    rows = slots.bytes.reshape(-1, size)
    for _ in range(2):
        slots.use(range(100, 125))
        rows[100:125] = 7
        assert held() - start > 20 * size
        for slot in range(101, 125):
            slots.discard(slot)
        assert held() - start < 8 * size and rows[100].min() == 7


def _slow_count(isa):
    """Item 0 takes so long that the other threads go to sleep."""
    k = Kernel("slow_count")
    (out,) = k.pointers("out")
    for item in k.items():
        for _ in k.loop(0, item.equals(0).select(k.index(3_000_000), 1)):
            out.atomic_add(1)
    return k


def test_threads_that_nap_in_a_step_go_on_with_it():
    pool, total = ThreadPool(Compiler(chosen_isa(), engine_config().cache_folder), [5]), Memory(8)
    call = Call(pool.compiler.compiled(_slow_count), Work(Count(8)), total, {})
    for _ in range(3):
        pool.run(CommandList([call] * 4))
    pool.close()
    assert total.bytes.view(np.int64)[0] == 12 * (3_000_000 + 7)
