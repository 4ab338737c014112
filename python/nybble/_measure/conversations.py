"""From one record of a data set to a model's input, through its chat template."""

import base64
import io
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from torch import Tensor

from nybble._core import Error, some_of

_CONVERSATIONS = ("messages", "conversations", "conversation")
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "function_call": "assistant",
    "observation": "tool",
}  # ShareGPT's.
_IMAGE = re.compile(r"\n?(<image>)\n?")  # LLaVA's mark.

Message = dict[str, Any]


def tokenizer_of(model: Any) -> Any:
    from nybble._hf import folder  # Other models are quantised without Transformers.

    return folder.tokenizer_of(model)


def _filled(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A table gives every row the fields of all the others, as nulls."""
    return {key: value for key, value in fields.items() if value is not None}


def _role(given: Any) -> str:
    """Many templates pass over a message whose role they do not know."""
    return str(given).strip().lower()


def _message(given: Any) -> Message:
    fields = _filled(given) if isinstance(given, Mapping) else {}
    if {"from", "value"} <= fields.keys():
        return {"role": _ROLES.get(_role(fields["from"]), _role(fields["from"])), "content": fields["value"]}
    if "role" not in fields or not fields.keys() & {"content", "tool_calls"}:
        found = some_of(list(map(str, fields))) or f"a {type(given).__name__}"
        raise Error(f"expected a message with role and content, or with from and value; found {found}")
    if isinstance(content := given.get("content"), list):
        content = [
            _filled(part) if isinstance(part, Mapping) else {"type": "text", "text": part} for part in content
        ]
    return fields | {"role": _role(fields["role"])} | ({"content": content} if "content" in given else {})


def _parts_of(message: Message) -> list[dict[str, Any]]:
    if isinstance(content := message.get("content") or "", list):
        return content
    pieces = filter(None, _IMAGE.split(str(content)))
    return [{"type": "image"} if piece == "<image>" else {"type": "text", "text": piece} for piece in pieces]


def _is_image(part: Mapping[str, Any]) -> bool:
    return part.get("type") in ("image", "image_url")


class Encoder:
    """The paths of images are relative to `folder`. A prompt ends where the assistant begins to answer."""

    def __init__(self, model: Any, folder: Path, is_prompt: bool = False) -> None:
        from nybble._hf.folder import processor_of

        self.tokenizer, self._processor = tokenizer_of(model), cache(lambda: processor_of(model))
        self._sees, self._folder = hasattr(model.config, "vision_config"), folder
        self._templated = partial(_templated, add_generation_prompt=is_prompt)

    @property
    def has_template(self) -> bool:
        with suppress(Error):  # A folder may lack the processor's files.
            return bool(self.tokenizer.chat_template or (self._sees and self._processor().chat_template))
        return False

    def __call__(self, record: Any) -> list[int] | dict[str, Tensor]:
        """Tokens, or for a record with images all that the processor gives."""
        if not isinstance(record, Mapping):
            record = {"text" if isinstance(record, str) else "messages": record}
        fields = _filled(record)
        images = fields.get("images", fields.get("image", []))
        images = list(images) if isinstance(images, list) else [images]
        if (key := next((key for key in _CONVERSATIONS if key in fields), None)) is not None:
            if not isinstance(fields[key], list | tuple):
                raise Error(f"expected a list of messages as {key}, found a {type(fields[key]).__name__}")
            return self._conversation([_message(one) for one in fields[key]], images, fields.get("tools"))
        if "text" in record:
            if not isinstance(text := fields.get("text", ""), str):
                raise Error(f"expected a string as text, found a {type(text).__name__}")
            if images:
                return self._conversation([{"role": "user", "content": text}], images, None)
            return self.tokenizer(text, verbose=False).input_ids if text.strip() else []
        found = some_of(list(map(str, record))) or "none"
        raise Error(f"expected one of the fields text, messages and conversations; found {found}")

    def _conversation(
        self, messages: list[Message], images: list[Any], tools: Any
    ) -> list[int] | dict[str, Tensor]:
        if not messages:
            return []
        parts = [part for one in messages if isinstance(one.get("content"), list) for part in one["content"]]
        if others := {str(part.get("type")) for part in parts if not _is_image(part)} - {"text"}:
            raise Error(f"expected texts and images in a message, found {some_of(sorted(others))}")
        if images or any(map(_is_image, parts)):
            shown = self._with_images(messages, images)
            return dict(
                self._templated(self._processor(), shown, tools, return_dict=True, return_tensors="pt")
            )
        if not self.tokenizer.chat_template and self._sees:  # Then only its processor may have one.
            shown = [one | {"content": _parts_of(one)} for one in messages]
            return list(self._templated(self._processor(), shown, tools, return_dict=True)["input_ids"][0])
        for one in messages:
            if isinstance(
                one.get("content"), list
            ):  # A tokenizer's template may expect a string, and print the list.
                one["content"] = "".join(str(part.get("text", "")) for part in one["content"])
        tokens: list[int] = self._templated(self.tokenizer, messages, tools, return_dict=False)
        return tokens

    def _with_images(self, messages: list[Message], images: list[Any]) -> list[Message]:
        """The record's images fill the marks in turn. With no marks, they open the user's first message."""
        messages = [one | {"content": _parts_of(one)} for one in messages]
        if not any(_is_image(part) for one in messages for part in one["content"]):
            first = next((one for one in messages if one["role"] == "user"), messages[0])
            first["content"] = [{"type": "image"} for _ in images] + first["content"]

        def opened(part: dict[str, Any]) -> dict[str, Any]:
            own = next((part[key] for key in ("image", "image_url", "path", "url") if key in part), None)
            if own is None and not images:
                raise Error("expected an image for each mark, found too few")
            return {"type": "image", "image": self.image(images.pop(0) if own is None else own)}

        for one in messages:
            one["content"] = [opened(part) if _is_image(part) else part for part in one["content"]]
        if images:
            raise Error(f"expected a mark for each image, found {len(images)} without")
        return messages

    def image(self, given: Any) -> Any:
        from PIL import Image, ImageOps

        if isinstance(given, Mapping):  # As the datasets library and OpenAI's API hold one.
            given = given.get("bytes") or given.get("path") or given.get("url")
        if isinstance(given, str) and re.match("https?://", given):
            raise Error(f"expected an image in the file or beside it, found the address {given}")
        try:
            if isinstance(given, str) and given.startswith("data:"):
                given = base64.b64decode(given.partition(",")[2])
            if not isinstance(given, Image.Image):
                given = Image.open(io.BytesIO(given) if isinstance(given, bytes) else self._folder / given)
            return ImageOps.exif_transpose(given).convert("RGB")
        except (OSError, ValueError, TypeError) as error:
            raise Error(f"cannot read an image: {error}") from None


def _templated(writer: Any, messages: list[Message], tools: Any, **options: Any) -> Any:
    from jinja2 import TemplateError

    if not writer.chat_template:
        raise Error("expected a model with a chat template for these messages, found none: give a field text")
    try:
        if isinstance(tools, str):  # As in ShareGPT.
            tools = json.loads(tools or "null")
        return writer.apply_chat_template(messages, tools=tools or None, tokenize=True, **options)
    except (TemplateError, TypeError, ValueError) as error:
        raise Error(f"the chat template refuses these messages: {error}") from None
