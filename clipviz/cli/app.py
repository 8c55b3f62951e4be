"""`clipviz app`."""

import argparse

from clipviz.cli.output import Commands, add_command
from clipviz.paths import app_folder


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "app", _app)
    parser.add_argument("--port", type=int, help="default: the first free one from 8501")
    parser.add_argument("--no-browser", action="store_true", help="do not open a browser tab")


def _app(options: argparse.Namespace) -> None:
    """Open the dashboard, for this machine only."""
    serve(port=options.port, browser=not options.no_browser)


def serve(*, port: int | None = None, browser: bool = True) -> None:
    from streamlit.web.cli import main as streamlit

    # Flags outrank STREAMLIT_* variables, which may have been set for another app.
    flags = ["--server.address=127.0.0.1", "--browser.gatherUsageStats=false", "--server.fileWatcherType=none"]
    flags += [f"--server.port={port}"] if port else []
    flags += [] if browser else ["--server.headless=true"]
    streamlit(["run", str(app_folder() / "app.py"), *flags], prog_name="streamlit")
