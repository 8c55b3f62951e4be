class ClipvizError(Exception):
    """A problem the user can fix. The message names the cause and is shown without a traceback."""
