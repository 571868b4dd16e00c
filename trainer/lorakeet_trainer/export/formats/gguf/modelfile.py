"""This module writes Ollama's Modelfile, whose template is in Go's language and not in Jinja.

The Jinja template is run on conversations of marks, and the text between the marks becomes the Go template. Other
conversations then show whether the two agree.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from lorakeet_trainer.export.formats.gguf.prompt import Prompt, conversation

_SYSTEM = "Lorakeet9system9text"
_TURN = re.compile(r"Lorakeet9turn\d+text")
# Ollama has no function that trims a text, so this template prints one without the blanks at its ends.
_TRIM = """\
{{- define "trimmed" }}{{ $text := . }}
{{- range len $text }}{{ if eq (index $text 0) 9 10 11 12 13 32 }}{{ $text = slice $text 1 }}{{ else }}{{ break }}{{ end }}{{ end }}
{{- $end := 0 }}{{ range $at := len $text }}{{ if not (eq (index $text $at) 9 10 11 12 13 32) }}{{ $end = $at }}{{ end }}{{ end }}
{{- if $text }}{{ slice $text 0 $end }}{{ slice (slice $text $end) 0 1 }}{{ end }}
{{- end }}
"""  # noqa: E501

Render = Callable[[str | None, list[str]], str | None]


@dataclass(frozen=True)
class _Form:
    """A form is the text around the turns, which may hold the mark of the system prompt."""

    only: str
    """This stands before a conversation's only question."""
    end: str
    history: tuple[str, str, str, str] | None = None
    """These stand before the first question, an answer, a later question and the last one. Else only the last shows."""
    trimmed: frozenset[str] = frozenset()

    def text(self, turns: list[str]) -> str:
        if len(turns) == 1 or not self.history:
            return self.only + turns[-1] + self.end
        first, answer, later, last = self.history
        gaps = [first, *[answer, later] * (len(turns) // 2 - 1), answer, last]
        return "".join(gap + turn for gap, turn in zip(gaps, turns, strict=True)) + self.end


def modelfile_settings(
    prompt: Prompt, bos: str, lead: str, stops: list[str], notify: Callable[[str, str], None]
) -> str:
    """Returns all of a Modelfile but its `FROM`. `bos` is the token that Ollama puts first by itself, if it does."""

    def render(system: str | None, turns: list[str]) -> str | None:
        text = prompt.text(conversation(system, turns))
        return text and lead + text.removeprefix(bos)

    def render_in_first_question(system: str | None, turns: list[str]) -> str | None:
        return render(None, [f"{system}\n\n{turns[0]}", *turns[1:]])

    # Gemma 2's template refuses a system prompt, which Ollama's cannot do.
    with_system = render if render(_SYSTEM, _marks(1)) else render_in_first_question
    plain, plain_agrees = _learnt(render, None)
    instructed, instructed_agrees = _learnt(with_system, _SYSTEM)
    if not (plain_agrees and instructed_agrees):
        cause = "the chat template cannot be written in Ollama's language, so the Modelfile's prompt may differ"
        notify("OllamaPromptDiffers", f"{cause} from the trained one; serve with llama-server, or edit its TEMPLATE")
    template = _TRIM if plain.trimmed | instructed.trimmed else ""
    template += f"{{{{- if .System }}}}\n{_in_go(instructed)}\n{{{{- else }}}}\n{_in_go(plain)}\n{{{{- end }}}}"
    # A Modelfile cannot quote every text, and Ollama also stops at the ids that the GGUF file names.
    lines = [f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop]
    # By default Ollama penalizes repeated tokens, and would answer unlike the trained model.
    return "\n".join([f'TEMPLATE """{template}"""', *lines, "PARAMETER repeat_penalty 1", ""])


def _marks(count: int) -> list[str]:
    return [f"Lorakeet9turn{index}text" for index in range(count)]


def _learnt(render: Render, system: str | None) -> tuple[_Form, bool]:
    """Returns the form of the conversations with this system prompt, and whether it gives the template's text."""
    single, long = (_TURN.split(render(system, _marks(count)) or "") for count in (1, 5))
    form = _Form(single[0], single[1]) if len(single) == 2 else _Form(f"{system}\n\n" if system else "", "")
    if len(long) == 6:
        form = replace(form, history=(long[0], long[1], long[2], long[4]))
    marks = _marks(3)
    padded = render(system and f" {system}\n", [f" {mark}\n" for mark in marks]) or ""
    roles = {"system": _SYSTEM, "assistant": marks[1], "user": marks[2]}
    unpadded = render(system, marks) or ""
    trimmed = frozenset(role for role, mark in roles.items() if _around(mark, padded) == _around(mark, unpadded) != "")
    turns = ["What is 2 + 2?", "It is 4.", "Sure?", "Yes,\nquite.", "Say <b>more</b>", "No.", "Why not?"]
    agrees = all(
        form.text(turns[:count]).replace(_SYSTEM, "Be brief.") == render(system and "Be brief.", turns[:count])
        for count in (1, 3, 5, 7)
    )
    return replace(form, trimmed=trimmed), agrees


def _around(mark: str, text: str) -> str:
    """Returns a mark with the blanks that follow it, or an empty text if it is not there."""
    found = re.search(rf"{mark}\s*", text)
    return found[0] if found else ""


def _in_go(form: _Form) -> str:
    def content(role: str, field: str) -> str:
        return f'{{{{ template "trimmed" {field} }}}}' if role in form.trimmed else f"{{{{ {field} }}}}"

    def text(gap: str) -> str:
        return content("system", "$.System").join(map(_literal, gap.split(_SYSTEM)))

    def choice(condition: str, yes: str, no: str) -> str:
        return yes if yes == no else f"{{{{ if {condition} }}}}{yes}{{{{ else }}}}{no}{{{{ end }}}}"

    question = content("user", ".Content")
    lines = ["{{- $first := true }}{{ range $at, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $at)) 1 }}"]
    if not form.history:
        return f"{lines[0]}\n{{{{- if $last }}}}{text(form.only)}{question}{text(form.end)}{{{{ end }}}}{{{{ end }}}}"
    first, answer, later, last = map(text, form.history)
    before = choice("$first", choice("$last", text(form.only), first), choice("$last", last, later))
    after = choice("$last", text(form.end), answer)
    lines.append('{{- if eq .Role "user" }}' + before + question + after + "{{ $first = false }}")
    lines.append('{{- else if eq .Role "assistant" }}' + content("assistant", ".Content"))
    return "\n".join([*lines, "{{- end }}{{ end }}"])


def _literal(text: str) -> str:
    """Returns Go that prints the text. No character of it can end the string, the action or the Modelfile's value."""
    named = {"\n": r"\n", "\\": r"\\", '"': r"\x22"}
    escaped = "".join(named.get(char) or (char if char.isprintable() else rf"\U{ord(char):08x}") for char in text)
    return f'{{{{ "{escaped}" }}}}' if text else ""
