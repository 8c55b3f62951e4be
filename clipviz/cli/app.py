"""`clipviz app`."""

import argparse

import clipviz
from clipviz import access
from clipviz.cli.output import Commands, add_command, remark
from clipviz.cli.study import add_variant_options
from clipviz.errors import ClipvizError
from clipviz.paths import app_folder
from clipviz.share.anonymous import KEEPABLE
from clipviz.share.serving import serve_publicly

_LOOPBACK = "127.0.0.1"


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "app", _app)
    parser.add_argument("--port", type=int, help="default: the first free one from 8501")
    parser.add_argument("--no-browser", action="store_true", help="do not open a browser tab")
    parser.add_argument(
        "--public",
        nargs="*",
        metavar="NAME",
        help="serve only anonymous copies of these, read-only (default: the demo)",
    )
    parser.add_argument(
        "--host", default=_LOOPBACK, help="with --public: the address to listen on (default: %(default)s)"
    )
    parser.add_argument("--live-tuning", action="store_true", help="with --public: let visitors tune prompts")
    parser.add_argument("--keep", action="append", default=[], choices=KEEPABLE, help="with --public: as for export")
    add_variant_options(parser)


def _app(options: argparse.Namespace) -> None:
    """Open the dashboard, for this machine only unless it is --public."""
    if options.public is None and (
        options.host != _LOOPBACK
        or options.live_tuning
        or options.keep
        or (options.split_column, options.prompts) != ("split", "default")
    ):
        raise ClipvizError("Options other than --port and --no-browser need --public. To work remotely, use ssh -L.")
    if options.public is not None:
        studies = [
            clipviz.open(name, split=options.split_column, prompts=options.prompts)
            for name in dict.fromkeys(options.public)
        ]
        for note in serve_publicly(studies, keep=options.keep, tuning=options.live_tuning):
            remark(note)
    serve(port=options.port, browser=not options.no_browser, host=options.host)


def serve(*, port: int | None = None, browser: bool = True, host: str = _LOOPBACK) -> None:
    from streamlit.web.cli import main as streamlit

    # Flags outrank STREAMLIT_* variables, which may have been set for another app.
    flags = [f"--server.address={host}", "--browser.gatherUsageStats=false", "--server.fileWatcherType=none"]
    flags += [f"--server.allowedHosts={name}" for name in (["*"] if access.public() else [_LOOPBACK, "localhost"])]
    flags += [] if host == _LOOPBACK else [f"--browser.serverAddress={host}"]  # or it would look up its public address
    flags += [f"--server.port={port}"] if port else []
    flags += [] if browser else ["--server.headless=true"]
    streamlit(["run", str(app_folder() / "app.py"), *flags], prog_name="streamlit")
