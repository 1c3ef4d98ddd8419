"""The two DAGs of the study of offline metrics. An online test runs between them."""

import logging
from contextlib import AbstractContextManager
from typing import Any

from airflow.sdk import (
    DAG,
    Connection,
    ExceptionRetryPolicy,
    Param,
    RetryAction,
    RetryRule,
    get_current_context,
    task,
)
from airflow.sdk.exceptions import AirflowSkipException

from offab.config.project import Project
from offab.config.projects import export_connections
from offab.orchestration.defaults import NON_RETRYABLE_ERRORS, TASK_DEFAULTS, build_project_field
from offab.orchestration.studies import AnalysisConf, DesignConf
from offab.study import messages
from offab.study.workflow import Study

logger = logging.getLogger(__name__)

DESIGN_DOC = """
### Study: train and design

Prepares an online test that shows which offline metrics predict online results. The settings are
the project's `studies/NAME.yaml`, and the run's **Report** tab holds the design.

| Step | What it does |
|---|---|
| `train_model` | Trains one recommender that spans a front of trade-offs. A retry resumes. |
| `design_test` | Measures the front, picks the groups, and computes the traffic they need. |
| `export_candidates` | If asked, writes the groups as a batch for the offline gate. |

When the online test has run, trigger `offab_study_analysis`.
"""

ANALYSIS_DOC = """
### Study: analyse

Reads the online results that the project's `studies/NAME.yaml` names, and tests each offline metric
against each KPI. The run's **Report** tab holds the verdicts, the best group for each KPI, and the
gate's own track record.
"""


def make_study_dag(dag_id: str, description: str, doc: str, **flags: Param) -> DAG:
    project_field = build_project_field("The project that holds the study.")
    study = Param(
        None,
        type=["null", "string"],
        title="Study",
        description="The NAME of studies/NAME.yaml. Empty: the project's only study.",
    )
    return DAG(
        dag_id,
        description=description,
        doc_md=doc,
        schedule=None,
        max_active_runs=1,  # two runs of one study would train into the same checkpoint
        params={name: Param(**field) for name, field in project_field.items()}
        | {"study": study, **flags},
        default_args=TASK_DEFAULTS
        | {
            "retry_policy": ExceptionRetryPolicy(
                [RetryRule(NON_RETRYABLE_ERRORS, RetryAction.FAIL)]
            )
        },
        tags={"offab"},
    )


def make_flag(title: str, description: str) -> Param:
    return Param(False, type="boolean", title=title, description=description)


def get_dag_run() -> Any:
    return get_current_context()["dag_run"]


def open_study(conf: AnalysisConf) -> AbstractContextManager[Study]:
    return conf.open_study(get_dag_run().run_id)


def log_progress(step: int, step_count: int, loss: float) -> None:
    if step % max(step_count // 20, 1) == 0:
        logger.info("Step %d of %d: loss %.4f", step, step_count, loss)


@task
def train_model() -> None:
    conf = DesignConf.parse(get_dag_run().conf)
    with open_study(conf) as study:
        study.train(replace=conf.replace, on_step=log_progress)


@task
def design_test() -> None:
    conf = DesignConf.parse(get_dag_run().conf)
    with open_study(conf) as study:
        design = study.design(replace=conf.replace, run_id=get_dag_run().run_id)
    logger.info("%s Report: %s", messages.format_test_size(design), design.report)


@task
def export_candidates() -> None:
    conf = DesignConf.parse(get_dag_run().conf)
    if not conf.export:
        raise AirflowSkipException("No export was asked for.")
    with open_study(conf) as study:
        logger.info("Batch for the offline gate: %s", study.export())


@task
def analyse_results() -> None:
    with open_study(AnalysisConf.parse(get_dag_run().conf)) as study:
        if isinstance(study.project, Project):
            export_connections([study.project.settings.queue], Connection.get)
        result = study.analyse(run_id=get_dag_run().run_id)
    logger.info("%s Report: %s", messages.format_headline(result), result.report)


with make_study_dag(
    "offab_study_design",
    "Train one recommender along a front of trade-offs, and design an online test of it.",
    DESIGN_DOC,
    replace=make_flag(
        "Replace", "Allow other groups than the stored design's. Not during its test."
    ),
    export=make_flag(
        "Export", "Also write the groups as a batch of candidates for the offline gate."
    ),
):
    train_model() >> design_test() >> export_candidates()

with make_study_dag(
    "offab_study_analysis", "Find which offline metrics predicted an online test.", ANALYSIS_DOC
):
    analyse_results()
