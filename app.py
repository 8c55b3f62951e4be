"""The launcher: streamlit run app.py"""

from importlib.resources import files

import streamlit as st
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware

# Streamlit checks the Host header on its WebSocket alone. This extends the check to downloads and every other route.
check_host = Middleware(TrustedHostMiddleware, allowed_hosts=st.get_option("server.allowedHosts"))
app = st.App(str(files("clipviz.ui") / "shell.py"), middleware=[check_host])
