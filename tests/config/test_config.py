import pytest

from offab import InputError
from offab.config.batch import list_active_batches, load_batch
from offab.config.database import Database
from offab.config.project import Project

PROJECT = "log: {path: log.csv}\nmetrics: {click: {role: goal}}\n"
PRODUCTION = "production: {kind: logged, column: p}\n"


def write_project(directory, text=PROJECT + PRODUCTION, **batches):
    (directory / "batches").mkdir()
    (directory / "offab.yaml").write_text(text)
    for name, content in batches.items():
        (directory / "batches" / f"{name}.yaml").write_text(content)
    return Project.load(directory)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PRODUCTION + "gate: {tpo: 3}", "gate: unknown key 'tpo'. Did you mean 'top'"),
        (PRODUCTION + "gate: {top: many}", "gate.top: .*integer.*'many'"),
        (PRODUCTION + "estimators: {cap: .nan}", "estimators.cap"),
        (PRODUCTION + PRODUCTION, "'production' appears 2 times"),
        (
            PRODUCTION + "queue: {url: 'postgresql://me:hunter2@db/x'}",
            r"holds a password(?!.*hunter2)",
        ),
        (
            "production: {kind: lists, path: 's3://me:hunter2@b/x'}",
            r"holds a password(?!.*hunter2)",
        ),
        (PRODUCTION + "queue: {url: 'postgresql://db/x?sslpassword=a'}", "holds a password"),
        ("production: {kind: score, path: a}", "production: .*needs a kind"),
        ("production: {kind: scores, path: a}", "set sampling to"),
        ("production: {kind: scores, path: a, sampling: top_k, temperature: 2}", "temperature"),
        ("production: {kind: scores, path: a, sampling: epsilon_greedy}", "epsilon"),
        ("production: {kind: logged, column: p, key: []}", "unknown key 'key'"),
        ("production: {kind: uniform, key: [item_id]}", "item_id"),
        ("production: {kind: uniform, trained_until: 2026-01-01}", "trained_until"),
        ("production: {kind: uniform, fallback: production}", "fallback"),
        ("production: {kind: python, callable: 'a:b', draws: 100000000}", "draws"),
        (
            "production: {kind: scores, path: a, sampling: top_k, columns: {scores: relevance}}",
            "unknown key 'scores' under columns. Did you mean 'score'",
        ),
        ("production: [", "isn't valid YAML"),
    ],
)
def test_an_invalid_project_is_refused_by_key(tmp_path, text, message):
    with pytest.raises(InputError, match=f"(?s)offab.yaml.*{message}"):
        write_project(tmp_path, PROJECT + text)


def test_names_and_versions_stay_strings(tmp_path):
    text = """candidates:
      007: {kind: uniform, version: 1.10, items: [007, 7, no]}
      no: {kind: uniform}
      null: {kind: uniform}"""
    candidates = load_batch(write_project(tmp_path, b=text), "b").candidates
    assert list(candidates) == ["007", "no", "null"]
    assert (candidates["007"].version, candidates["007"].items) == ("1.10", ["007", "7", "no"])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "b",
            "candidates: {x: {kind: uniform}}\ngate: {top: 50}",
            "'gate'. A batch can't change it",
        ),
        ("b", "candidates: {}", "1 to 1,000 candidates"),
        ("b", "candidates: {production: {kind: uniform}}", "taken by production"),
        ("../offab", "", "has no batch '../offab'"),
    ],
)
def test_an_invalid_batch_is_refused(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        load_batch(write_project(tmp_path, b=text), name)


def test_the_daily_run_skips_inactive_batches_but_not_invalid_ones(tmp_path):
    valid_batch = "candidates: {x: {kind: uniform}}\n"
    project = write_project(
        tmp_path, on=valid_batch, off=valid_batch + "active: false", broken="candidates: ["
    )
    assert list_active_batches(project) == ["broken", "on"]


def test_a_password_comes_from_the_environment_and_stays_hidden(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "p@ss/word")
    url = Database(url="postgresql://me:${SECRET}@db/x").resolve_url(tmp_path)
    assert (url.password, url.host) == ("p@ss/word", "db")
    assert "word" not in str(url)


def test_a_section_with_its_lines_commented_out_has_its_defaults(tmp_path):
    assert (
        write_project(tmp_path, PROJECT + PRODUCTION + "gate:\n#  top: 2\n").settings.gate.top == 5
    )


def test_a_metric_cannot_take_a_name_that_describes_a_row(tmp_path):
    with pytest.raises(InputError, match="metrics: 'day' describes a row"):
        write_project(tmp_path, PROJECT.replace("click", "day") + PRODUCTION)
