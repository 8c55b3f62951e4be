"""The yardstick: a Streamlit page that redraws one plotly bar chart."""

import plotly.graph_objects as go
import streamlit as st

choice = st.segmented_control("Choice", ["One", "Two"], default="One", required=True)
st.plotly_chart(go.Figure(go.Bar(y=[1, 2, 3, 4] if choice == "One" else [4, 3, 2, 1])))
