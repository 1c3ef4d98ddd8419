"""A change of `queue.name` or of the directory gives the same queue, or a refusal."""

import shutil
import uuid

import pytest

from offab.config.project import Project
from offab.errors import InputError
from offab.queue import Queue, check_queue
from tests.dags.builders import edit_yaml
from tests.queue.builders import apply_decisions, get_states, make_decision, make_project


def start_test(project):
    apply_decisions(project, make_decision("a"))
    Queue.open(project).claim(by="ana")


@pytest.mark.parametrize(("before", "after"), [(None, "shop"), ("shop", None), ("x", "y")])
def test_a_private_file_keeps_its_queue_under_any_name(tmp_path, before, after):
    start_test(make_project(tmp_path / "shop", name=before))
    project = make_project(tmp_path / "shop", name=after)
    assert apply_decisions(project, make_decision("a"), day=2).queued == []
    assert get_states(Project.load(shutil.move(project.root, tmp_path / "moved"))) == {
        "a": "running"
    }


def test_a_renamed_project_is_refused_until_it_names_its_queue(tmp_path, location):
    url, name = location.get("url", f"sqlite:///{tmp_path}/shared.db"), uuid.uuid4().hex
    start_test(make_project(tmp_path / name, url=url))
    project = Project.load(shutil.move(tmp_path / name, tmp_path / f"{name}-2"))

    for operation in (check_queue, get_states, lambda _: start_test(project)):
        with pytest.raises(InputError, match=f"`queue.name: {name}`"):
            operation(project)
    assert get_states(make_project(project.root, url=url, name=f"{name}-copy")) == {}
    assert get_states(make_project(project.root, url=url, name=name)) == {"a": "running"}


def test_a_store_outside_the_project_refuses_the_directorys_name(tmp_path):
    def load_project(**queue):
        root = make_project(tmp_path / "shop", **queue).root
        edit_yaml(root / "offab.yaml", {"store": {"url": str(tmp_path / "store")}})
        return Project.load(root)

    start_test(load_project())
    with pytest.raises(InputError, match=r"`queue\.name: default`"):
        get_states(load_project(name="shop"))
    assert get_states(load_project(name="default")) == {"a": "running"}
