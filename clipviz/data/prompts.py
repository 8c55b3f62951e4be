"""Templates and the prompts they make."""

from collections.abc import Sequence

from clipviz.errors import ClipvizError

DEFAULT_TEMPLATE = "a photo of a {}."


def check_templates(templates: Sequence[str]) -> None:
    for template in templates:
        if "{}" not in template:
            raise ClipvizError(f"The template {template!r} needs {{}} where the class name goes.")


def fill(template: str, class_name: str) -> str:
    # Not str.format: other braces in a template or a name are text.
    return template.replace("{}", class_name.replace("_", " "))
