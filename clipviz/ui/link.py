"""A button that copies the address of the current view."""

import streamlit as st

_HTML = '<button type="button">Copy link</button>'
_CSS = """
button {
  font: inherit; font-size: 0.9rem; width: 100%; padding: 0.4rem 0.8rem; cursor: pointer; color: inherit;
  background: none; border: 1px solid var(--st-border-color); border-radius: var(--st-base-radius);
}
button:hover { border-color: var(--st-primary-color); }
"""
# Browsers offer the clipboard on https and localhost only.
_JS = """
export default function ({ parentElement }) {
  const button = parentElement.querySelector("button");
  button.onclick = async () => {
    if (!navigator.clipboard) return prompt("The link to this view", location.href);
    await navigator.clipboard.writeText(location.href);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy link"), 1500);
  };
}
"""


def copy_link(key: str) -> None:
    st.components.v2.component("clipviz_link", html=_HTML, css=_CSS, js=_JS)(key=key)
