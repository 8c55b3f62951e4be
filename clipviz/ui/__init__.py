"""The dashboard shell and the controls that pages share."""
