"""The logic of the DAGs' tasks. It imports neither Airflow nor a numeric library."""
