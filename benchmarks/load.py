"""Visit an exported app from many sessions at once, on loopback, and watch the server's memory.

clipviz export flowers102 --app BUNDLE
python benchmarks/load.py BUNDLE [--python BUNDLE_VENV/bin/python] [--at-once 20] [--visits 200]

A visit opens a session over Streamlit's WebSocket, as a browser does, browses four views and retrains two combiners
with its own seed.
"""

import argparse
import asyncio
import statistics
import sys
import time
from pathlib import Path

import psutil
from streamlit.proto.Alert_pb2 import Alert
from streamlit.proto.BackMsg_pb2 import BackMsg
from streamlit.proto.ForwardMsg_pb2 import ForwardMsg
from websockets.asyncio.client import connect

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from browsing import free_port, serving

NORMALIZATIONS = ["L2", "UN", "DN", "DN%2BL2"]


def views(number):
    shots = ["All", 1, 2, 4, 8][number % 5]
    return [
        ("", f"norm={NORMALIZATIONS[number % 4]}"),
        ("agreement", ""),
        ("images", f"page={1 + number % 50}"),
        ("calibration", ""),
        ("ensembles", f"method=NNC&seed={number}&shots={shots}"),
        ("ensembles", f"method={['Fusion', 'GAC', 'Self-train'][number % 3]}&seed={number}&shots={shots}"),
    ]


async def view(url, page, query):
    """The errors that the page shows."""
    request, errors, drawn = BackMsg(), [], 0
    request.rerun_script.page_name, request.rerun_script.query_string = page, query
    async with connect(
        url.replace("http", "ws") + "/_stcore/stream", max_size=None, ping_interval=None, open_timeout=60, proxy=None
    ) as socket:
        await socket.send(request.SerializeToString())
        async for raw in socket:
            message = ForwardMsg.FromString(raw)
            element = message.delta.new_element
            drawn += 'class="finding"' in element.html.body
            if element.HasField("exception") or (element.HasField("alert") and element.alert.format == Alert.ERROR):
                errors.append(element.exception.message or element.alert.body)
            if message.HasField("script_finished") and message.script_finished == ForwardMsg.FINISHED_SUCCESSFULLY:
                return errors if drawn else [*errors, f"{page}?{query} drew no finding"]
    return [f"{page}?{query} lost its connection"]


async def load(url, server, at_once, visits):
    numbers, errors, seconds, memory = iter(range(visits)), [], [], []

    async def visitor():
        for number in numbers:
            for page, query in views(number):
                started = time.perf_counter()
                errors.extend(await view(url, page, query))
                seconds.append(time.perf_counter() - started)
            memory.append(server.memory_info().rss / 1e6)

    started = time.perf_counter()
    await asyncio.gather(*(visitor() for _ in range(at_once)))
    print(f"{visits} visits, {at_once} at once: {len(seconds)} views in {time.perf_counter() - started:.0f} s")
    print(
        f"a view: median {statistics.median(seconds):.1f} s, slowest {max(seconds):.1f} s; errors: {len(errors)}",
        *set(errors),
    )
    fifth = max(1, visits // 5)
    print(
        "median MB by fifth of the visits:",
        *(f"{statistics.median(memory[at : at + fifth]):.0f}" for at in range(0, visits, fifth)),
    )
    peak = next(line for line in Path(f"/proc/{server.pid}/status").read_text().splitlines() if "VmHWM" in line)
    print(f"peak: {int(peak.split()[1]) * 1024 / 1e6:.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--at-once", type=int, default=20)
    parser.add_argument("--visits", type=int, default=200)
    options, port = parser.parse_args(), free_port()
    flags = ["--server.address=127.0.0.1", f"--server.port={port}", "--server.headless=true"]
    with serving(
        [options.python, "-m", "streamlit", "run", "app.py", *flags], port, cache="", cwd=options.bundle
    ) as url:
        asyncio.run(load(url, psutil.Process().children()[0], options.at_once, options.visits))


if __name__ == "__main__":
    main()
