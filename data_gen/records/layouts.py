"""Brings the published layouts of conversations to one: a prompt, and replies that are text."""

import contextlib
import json
import re
from typing import Any

from data_gen.records.rows import fold

_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_CONVERSATIONS = "messages", "conversations", "conversation"
_QUESTIONS = "instruction", "question", "query"
_SYSTEMS = "system", "system_prompt"
NAMES = {"prompt", "chosen", "rejected", "response", "completion", "output", "input", "tools"}
NAMES |= {*_CONVERSATIONS, *_QUESTIONS, *_SYSTEMS}
Turns = list[dict[str, Any]]


def standardised(row: dict[str, Any]) -> dict[str, Any]:
    """Raises ValueError for a part that no model here could be shown, rather than lose it."""
    found = {fold(k): v for k, v in row.items() if fold(k) in NAMES and v not in (None, "", [])}
    if found.pop("tools", "[]") != "[]":
        raise ValueError("it has tools, which are not supported. Remove such rows")
    row = {key: value for key, value in row.items() if fold(key) not in found}
    prompt = _turns(found["prompt"]) if "prompt" in found else None
    replies = {key: _turns(found[key]) for key in ("chosen", "rejected") if key in found}
    response = _first(found, "response", "completion", *["output"] * (prompt is None))
    if prompt is None and not any(map(_holds_prompt, replies.values())):
        prompt = _turns(_first(found, *_CONVERSATIONS)) or _question(found)

    if response is None and not replies and isinstance(prompt, list):
        prompt, response = _last_reply(prompt)
    elif isinstance(turns := _turns(response, transcripts=False), list):
        earlier, response = _last_reply(turns)
        prompt = [*_as_list(prompt), *earlier] if earlier else prompt
    if system := _first(found, *_SYSTEMS):
        if prompt is not None:
            prompt = _after(system, _as_list(prompt))
        for key, reply in replies.items():
            if _holds_prompt(reply):
                replies[key] = _after(system, reply)
            elif prompt is None:
                raise ValueError("it has a system text, but no prompt. Add one")
    parts = {"prompt": prompt, "response": response} | replies
    return row | {key: value for key, value in parts.items() if value is not None}


def _first(found: dict[str, Any], *names: str) -> Any:
    return next((found[name] for name in names if name in found), None)


def _holds_prompt(reply: Any) -> bool:
    return isinstance(reply, list) and len(reply) > 1


def _question(found: dict[str, Any]) -> Any:
    """Alpaca's rows have an instruction, and may have an input to it."""
    parts = [str(part) for part in (_first(found, *_QUESTIONS), found.get("input")) if part]
    return "\n\n".join(parts) or None


def _as_list(prompt: Any) -> Turns:
    if isinstance(prompt, list):
        return prompt
    return [] if prompt is None else [{"role": "user", "content": prompt}]


def _after(system: Any, turns: Turns) -> Turns:
    first = {"role": "system", "content": system}
    return turns if turns[:1] == [first] else [first, *turns]


def _last_reply(turns: Turns) -> tuple[Turns, Any]:
    is_reply = isinstance(turns[-1], dict) and turns[-1].get("role") == "assistant"
    return (turns[:-1], turns[-1]["content"]) if is_reply else (turns, None)


def _turns(value: Any, *, transcripts: bool = True) -> Any:
    """A conversation as a list of {"role", "content"}. Other values stay as they are."""
    if isinstance(value, str):
        if transcripts and _SPEAKER.match(value) and "\n\nAssistant:" in value:
            return _transcript(value)
        if value.startswith(("[", "{")):  # A table's cell.
            with contextlib.suppress(json.JSONDecodeError, RecursionError):
                if _is_conversation(parsed := json.loads(value)):
                    return _turns(parsed)
    elif _is_conversation(value):
        return list(map(_message, value if isinstance(value, list) else [value]))
    return value


def _is_conversation(value: Any) -> bool:
    def is_turn(turn: Any) -> bool:
        keys = set(map(fold, turn)) if isinstance(turn, dict) else set()
        return bool(keys & {"role", "from"} and keys & {"content", "value", "tool_calls"})

    return all(map(is_turn, value if isinstance(value, list) and value else [value]))


def _transcript(text: str) -> Turns:
    """One that ends on "Assistant:" is a prompt, and has no such turn."""
    _, *parts = _SPEAKER.split(text)
    speakers, said = parts[::2], parts[1::2]
    turns = [
        _message({"role": a, "content": b.strip()}) for a, b in zip(speakers, said, strict=True)
    ]
    return turns if turns[-1]["content"] else turns[:-1]


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    turn = {fold(key): value for key, value in turn.items()}
    role, content = fold(str(_first(turn, "role", "from"))), _first(turn, "content", "value")
    is_call = turn.get("tool_calls") or turn.get("function_call")
    if is_call or role in ("tool", "function", "function_call", "observation"):
        raise ValueError("it has tool_calls, which are not supported. Remove such rows")
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, dict) else None for part in content]
        if not all(isinstance(text, str) for text in texts):
            raise ValueError("a message holds more than text. Remove such rows")
        content = "".join(map(str, texts))
    return {"role": _ROLES.get(role, role), "content": content}
