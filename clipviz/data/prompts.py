"""Templates and the prompts they make."""

from collections.abc import Sequence

from clipviz.data import limits
from clipviz.errors import ClipvizError

DEFAULT_TEMPLATE = "a photo of a {}."


def check_prompts(templates: Sequence[str], class_names: Sequence[str] = ()) -> None:
    """The checks that need no tokenizer."""
    if len(class_names) > limits.MAX_CLASSES:
        raise ClipvizError(
            f"There are {len(class_names):,} classes, and the limit is {limits.MAX_CLASSES:,}. "
            "Are the labels file names or captions?"
        )
    if len(class_names) * len(templates) > limits.MAX_PROMPTS:
        raise ClipvizError(f"Classes times templates may be at most {limits.MAX_PROMPTS:,}. Use fewer templates.")
    for text in [*templates, *class_names]:
        if len(text) > limits.MAX_TEXT_LENGTH:
            raise ClipvizError(
                f"{text[:40]!r}... has {len(text):,} characters. A template or class name may have "
                f"{limits.MAX_TEXT_LENGTH:,}, and CLIP reads about 60 words."
            )
    for template in templates:
        if "{}" not in template:
            raise ClipvizError(f"The template {template!r} needs {{}} where the class name goes.")


def fill(template: str, class_name: str) -> str:
    # Not str.format: other braces in a template or a name are text.
    return template.replace("{}", class_name.replace("_", " "))


def as_read(class_name: str) -> str:
    """Equal for names that CLIP's tokenizer cannot tell apart."""
    return " ".join(class_name.replace("_", " ").lower().split())
