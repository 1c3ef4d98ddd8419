"""Writes the .env that docker-compose.yaml needs, with new secrets. Standard library only."""

import argparse
import base64
import os
import secrets
from collections.abc import Sequence
from pathlib import Path

PASSWORDS = ("ADMIN_PASSWORD", "VIEWER_PASSWORD", "POSTGRES_PASSWORD", "REDIS_PASSWORD")
# The image always has the other extras.
EXTRAS = (
    *("pareto", "lightgbm", "xgboost", "onnx", "mlflow"),
    *("delta", "iceberg", "bigquery", "snowflake", "clickhouse", "trino", "gcs", "azure"),
)


def make_compose_variables(projects: Path, extras: Sequence[str] = ()) -> dict[str, str]:
    return {
        "OFFAB_PROJECTS": str(projects.resolve()),
        "OFFAB_EXTRAS": ",".join(extras),
        "AIRFLOW_UID": str(projects.stat().st_uid),
        "AIRFLOW_PORT": "8080",
        **{name: secrets.token_hex(16) for name in PASSWORDS},
        "API_SECRET": secrets.token_hex(32),
        "JWT_SECRET": secrets.token_hex(64),
        "FERNET_KEY": base64.urlsafe_b64encode(secrets.token_bytes(32)).decode(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("projects", type=Path, help="a project directory, or their parent")
    parser.add_argument("--out", type=Path, default=Path(__file__).resolve().parents[1] / ".env")
    parser.add_argument("--extras", nargs="+", choices=EXTRAS, default=[], help="for the image")
    options = parser.parse_args()
    if not any([*options.projects.glob("offab.yaml"), *options.projects.glob("*/offab.yaml")]):
        parser.error(f"there is no offab.yaml in {options.projects}, or in a subdirectory.")
    if set(str(options.projects.resolve())) & set(":'\n"):
        parser.error(
            f"Compose can't mount {options.projects.resolve()}: it has a colon or a quote."
        )
    if options.out.exists():
        parser.error(
            f"{options.out} exists, and the database needs its passwords. Edit it instead."
        )
    variables = make_compose_variables(options.projects, options.extras)
    lines = [f"{name}='{value}'\n" for name, value in variables.items()]
    options.out.with_name("config").mkdir(exist_ok=True)  # or Docker creates it as root
    with os.fdopen(os.open(options.out, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.writelines(lines)
    print(f"Wrote {options.out}. Log in as admin, with its ADMIN_PASSWORD.")


if __name__ == "__main__":
    main()
