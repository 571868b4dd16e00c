import itertools
import json
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import yaml

from lorakeet import Reason, Status, load_manifest
from lorakeet.output import Output
from lorakeet_cli.paths import with_absolute_paths
from lorakeet_trainer.export import retention
from lorakeet_trainer.export.retention import remove_old_runs
from lorakeet_trainer.export.stage import export
from lorakeet_trainer.local import check_job
from lorakeet_trainer.process.reporter import Reporter
from lorakeet_trainer.results import files
from lorakeet_trainer.storage.run_folder import Result, RunFolder
from lorakeet_trainer.storage.run_ids import is_run_of
from lorakeet_trainer.storage.store import Store, StoreUnavailable
from tests.support.methods import METHODS, recipe
from tests.support.registry import Registry
from tests.support.scoring import EXACT


@pytest.fixture(autouse=True)
def a_minute_for_each_run(monkeypatch):
    minutes = itertools.count()
    monkeypatch.setattr(files, "utc_now", lambda: datetime(2020, 1, 1, tzinfo=UTC) + timedelta(minutes=next(minutes)))


def run(project, seed, code=0, lora=None, **output):
    spec = {"training": {"seed": seed, "maxSteps": 2}, "lora": lora or {}, "output": output}
    return project.run(code=code, **spec).status["runId"]


def stored(project):
    return {path.name for path in (project.folder / "out").iterdir() if path.is_dir()}


def test_only_this_jobs_older_finished_runs_go(project):
    others = set()
    for metadata in ({"name": "job", "namespace": "other"}, {"name": "job-b"}):
        document = yaml.safe_load(project.manifest(training={"maxSteps": 2}).read_text()) | {"metadata": metadata}
        others.add(project.cli("run", project.write("other.yaml", yaml.safe_dump(document)), "--json").status["runId"])
    others.add(project.run(code=75, pauseAtStep=1).status["runId"])
    others.add(project.write("out/job-0123abcd/notes.txt", "mine").parent.name)
    first, second, third = (run(project, seed) for seed in range(3))
    shutil.copytree(project.folder / "out" / first, project.folder / "out/job-aaaaaaaa")
    others.add("job-aaaaaaaa")
    outside = project.write("elsewhere/file", "kept")
    (project.folder / "out" / first / "link").symlink_to(outside.parent)

    ran = project.run(training={"seed": 2, "maxSteps": 2}, output={"keepRuns": 2})
    assert stored(project) == others | {second, third} and f"removed the run {first}" in ran.log
    assert outside.exists() and "exported" not in ran.status
    # After a step back, the run that is in use is not the newest.
    assert run(project, 1, keepRuns=1) == second and stored(project) == others | {second, third}


@pytest.mark.slow
def test_a_run_that_is_published_or_read_stays_until_it_no_longer_is(project, tmp_path_factory):
    with Registry(tmp_path_factory.mktemp("registry"), "open") as registry:
        targets = [{"uri": "live"}, {"uri": registry.new_repository(), "plainHttp": True}]
        targets = [target | {"versioned": True} for target in targets]
        in_folder, in_registry = (run(project, seed, publish=[target]) for seed, target in enumerate(targets))
        read, _ = run(project, 2), run(project, 3)
        continuing = {"initFrom": {"uri": f"out/{read}/adapter"}}
        last = run(project, 4, lora=continuing, keepRuns=1, publish=targets)
        assert stored(project) == {in_folder, in_registry, read, last}
        shutil.rmtree(project.folder / "live" / in_folder)
        newest = run(project, 5, keepRuns=1, publish=targets)
        assert stored(project) == {in_registry, last, newest}


@pytest.mark.slow
def test_a_sweep_counts_as_one_run(project):
    def sweep(rates, code=0, **output):
        spec = {"evaluation": {"fraction": 0.2}, "training": {"maxSteps": 3, "warmupSteps": 0}, "output": output}
        return project.run(code=code, sweep={"learningRate": rates}, **spec)

    old = sweep([0.001, 0.002, 0.01])
    assert {trial["state"] for trial in old.status["trials"]} == {"Won", "Stopped"}
    before = stored(project)
    new = sweep([0.001, 0.02, 0.03], keepRuns=1)
    trials = {trial["runId"] for trial in new.status["trials"]}
    assert len(trials & before) == 1 and len(stored(project)) == 4 and stored(project) & before == trials & before
    assert sweep([0.001, 0.02, 0.03], keepRuns=1).status["trials"] == new.status["trials"]
    # A sweep has its plan until it is over.
    (folder,) = stored(project) - trials
    plain = project.run(code=75, pauseAtStep=1).status["runId"]
    shutil.move(project.folder / "out" / plain / "tokens", project.folder / "out" / folder)
    shutil.rmtree(project.folder / "out" / plain)
    assert {run(project, 0, keepRuns=1), folder, *trials} == stored(project)
    shutil.rmtree(project.folder / "out" / folder / "tokens")
    assert {run(project, 0, keepRuns=1)} == stored(project)


@pytest.mark.slow
def test_a_removal_that_is_cut_short_is_finished_by_the_next(project, s3, monkeypatch):
    old = run(project, 0, uri=s3)
    original = Store.delete

    def delete(store, path):
        if store.uri.endswith(old) and path == "report.html":
            raise StoreUnavailable("down")
        original(store, path)

    with monkeypatch.context() as patch:
        patch.setattr(Store, "delete", delete)
        new = run(project, 1, code=1, uri=s3, keepRuns=1)
    run(project, 1, uri=s3, keepRuns=1)
    assert {entry.path.partition("/")[0] for entry in Store(s3, Reason.INVALID_SPEC).list()} == {new, "latest.json"}


def test_nothing_is_removed_beside_a_run_of_a_later_release(project):
    first, second = run(project, 0), run(project, 1)
    project.write(f"out/{second}/run.json", json.dumps({"formatVersion": 2}))
    ran = project.run(output={"keepRuns": 1})
    assert {first, second} < stored(project) and ran.status["warnings"][-1]["reason"] == "RunsKept"


def test_a_run_that_cannot_be_removed_fails_nothing_and_holds_up_no_other(project, monkeypatch):
    first, _ = run(project, 0), run(project, 1)
    original = shutil.rmtree

    def rmtree(path, **options):
        if first in str(path):
            raise PermissionError(13, "Permission denied")
        original(path, **options)

    monkeypatch.setattr(shutil, "rmtree", rmtree)
    ran = project.run(output={"keepRuns": 1})
    assert stored(project) == {first, ran.status["runId"]} and first in ran.status["warnings"][-1]["message"]


@pytest.mark.slow
def test_what_an_unfinished_run_or_another_target_still_needs_stays(project):
    continued, live, base = run(project, 0), run(project, 1, publish=[{"uri": "live"}]), run(project, 2, merge=True)
    paused = project.run(code=75, pauseAtStep=1, lora={"initFrom": {"uri": f"out/{continued}/adapter"}})
    on_merged = project.run(base=project.folder / "out" / base / "merged").status["runId"]
    unused, last = run(project, 3), run(project, 4)
    job = load_manifest(project.manifest(output={"uri": f"{project.folder}/out"}))
    output = Output(uri=job.spec.output.uri, keepRuns=1, publish=[{"uri": f"{project.folder}/live"}])
    spec = job.spec.model_copy(update={"output": output})
    remove_old_runs(spec, "default", RunFolder(output.uri, last), reporter := Reporter(), project.folder)
    assert stored(project) == {continued, live, base, paused.status["runId"], last}
    assert [f"job-{one}" for one in reporter.report.removed] == [on_merged, unused]


@pytest.mark.slow
@pytest.mark.parametrize("judged", [{}, {"scoring": {"graders": [EXACT], "limit": 1, "maxNewTokens": 1}}])
def test_a_run_that_the_job_goes_back_to_during_an_export_stays(project, monkeypatch, judged):
    def spec(seed):
        return {"training": {"seed": seed, "maxSteps": 2}, "evaluation": {"fraction": 0.2}} | judged

    first = project.run(**spec(0)).status["runId"]
    earlier = with_absolute_paths(load_manifest(project.manifest(**spec(0))), project.folder)
    checks = [lambda: check_job(earlier, Status(), write=True)]
    monkeypatch.setattr(retention, "is_published", lambda *_: checks and checks.pop()())
    second = project.run(**spec(1), output={"keepRuns": 1, "publish": [{"uri": "live"}]}).status["runId"]
    assert stored(project) == {first, second} and not checks
    if judged:  # Until it has been scored, it is not the run in latest.json.
        export(
            load_manifest(project.manifest(output={"uri": earlier.spec.output.uri, "keepRuns": 1})).spec,
            second,
            Reporter(),
            project.folder,
        )
        assert stored(project) == {first, second}


def assert_is_told_from_a_namesakes(record):
    result = Result.model_validate_json(record.read_bytes())
    assert is_run_of("default", "job", result) and not is_run_of("other", "job", result)


@pytest.mark.parametrize("record", sorted(Path(__file__).parent.parent.glob("trainer/stored/*/finished/*/run.json")))
def test_a_released_run_is_told_from_a_namesakes(record):
    assert_is_told_from_a_namesakes(record)


@pytest.mark.slow
@pytest.mark.parametrize("method", [None, *METHODS])
def test_a_run_of_any_recipe_is_told_from_a_namesakes(project, method):
    spec = {
        "model": {"configOverrides": {"attention_bias": False, "pad_token_id": None}},
        "data": {"template": {"prompt": "{{ prompt }}", "completion": "{{ completion }}"}, "weight": 1.5},
        "tokenizer": {"addTokens": ["<a>"], "chatTemplateArgs": {"uri": None}},
        "lora": {"targetPattern": ".*q_proj", "dora": True},
        "training": {"maxSteps": 2, "warmupSteps": 1},
        "evaluation": {"fraction": 0.2, "keepBest": True},
    }
    ran = project.run(**recipe(project, method) if method else spec)
    assert_is_told_from_a_namesakes(ran.adapter.parent / "run.json")
