"""The Chat Completions API, which most servers speak."""

from outlast.models.chat.reader import Reader
from outlast.models.chat.request import PATH, echoed_fields, fields, optional_fields

__all__ = ["PATH", "Reader", "echoed_fields", "fields", "optional_fields"]
