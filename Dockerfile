# Airflow with offab, its DAGs and its plugin. docker-compose.yaml runs every service from it.

# Numba's cache is keyed by the CPU that it compiles for, which by default is the build machine's.
# A fixed target makes the image's kernels valid on every host that has its instructions.
FROM python:3.14-slim AS amd64
ARG X86_CPU_NAME=x86-64-v3
ENV NUMBA_CPU_NAME=$X86_CPU_NAME

FROM python:3.14-slim AS arm64
ENV NUMBA_CPU_NAME=generic

FROM $TARGETARCH

ENV AIRFLOW_HOME=/opt/airflow \
    NUMBA_CPU_FEATURES="" \
    NUMBA_CACHE_DIR=/opt/airflow/cache/numba \
    PIP_NO_CACHE_DIR=1 \
    PIP_DISABLE_PIP_VERSION_CHECK=1

# LightGBM needs OpenMP.
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /usr/src/offab
COPY requirements.txt .
RUN pip install --no-deps -r requirements.txt
COPY . .
# More of offab's extras, such as "pareto,lightgbm".
ARG EXTRAS=""
RUN pip install --constraint requirements.txt ".[celery,postgres,s3${EXTRAS:+,$EXTRAS}]" \
    && offab airflow install
# Into the package's own directories, which every user can read and no volume hides.
RUN env --unset NUMBA_CACHE_DIR offab compile

# The id of whoever owns the projects' folder, so that tasks can write reports into it.
ARG AIRFLOW_UID=50000
RUN useradd --non-unique --uid "$AIRFLOW_UID" --home-dir "$AIRFLOW_HOME" --no-create-home airflow \
    && mkdir -p "$AIRFLOW_HOME/logs" "$AIRFLOW_HOME/cache" \
    && chown airflow "$AIRFLOW_HOME" "$AIRFLOW_HOME/logs" "$AIRFLOW_HOME/cache"
USER airflow
WORKDIR $AIRFLOW_HOME
CMD ["airflow", "--help"]
