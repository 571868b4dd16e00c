"""Templates that would run on, or fill the memory, end the check."""

import jinja2.sandbox
import pytest

from lorakeet_trainer.data import sandbox

LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (LOOPS.replace("BODY", ""), "runs for more than"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}", "runs for more than"),
        (LOOPS.replace("BODY", "{{ 'a' * 100000 }}"), "makes more than 64 Mi"),
        ("{{ 'a' * 99999999999 }}", "makes more than 64 Mi"),
        (
            "{% set n = namespace(s='a') %}{% for a in range(60) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
            "makes more than 64 Mi",
        ),
        ("{{ 9 ** (9 ** 12) }}", "makes a number of more than"),
        (
            "{% set n = namespace(s=9) %}{% for a in range(60) %}{% set n.s = n.s * n.s %}{% endfor %}",
            "makes a number of more than",
        ),
    ],
)
def test_a_runaway_template_ends_the_check_even_where_bad_rows_are_skipped(project, monkeypatch, source, cause):
    if cause.startswith("runs"):
        monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.05)
    data = {"template": {"text": "{{ prompt }}" + source}, "onInvalid": "skip"}
    assert f"template.text {cause}" in project.refusal("InvalidSpec", data=data)


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in items if a % 2 %}{{ loop.index }}/{{ loop.length }}:{{ a * 2 ** a }} {% else %}none{% endfor %}",
        "{% macro f(n) %}{{ '-' * n }}{{ f(n - 1) if n }}{% endmacro %}{% set a, b = 2, 0.5 %}{{ f(a) }}{{ a ** -b }}",
        "{% for a in [[1, [2]], 3] recursive %}{{ loop(a) if a is iterable else a }};{% endfor %}{{ 2 * items }}",
    ],
)
def test_the_guards_change_no_text(source):
    variables = {"items": [1, 2, 3]}
    plain = jinja2.sandbox.ImmutableSandboxedEnvironment().from_string(source).render(variables)
    bounded = sandbox.BoundedTemplate(jinja2.sandbox.ImmutableSandboxedEnvironment(), source, "template")
    assert bounded.render(variables) == plain != ""
