"""The plugin's web application. Only plugin and airflow_host import Airflow."""

PREFIX = "/offab"
MAIN_DAG = "offline_ab_test"
REVIEW_DAG = "offab_review"
REPORTING_DAGS = (MAIN_DAG, "offab_study_design", "offab_study_analysis")
