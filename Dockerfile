# recause's server, as a user without privileges. docs/operations.md says how to run it.
FROM python:3.11-slim

# LightGBM needs OpenMP's runtime.
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/*
RUN useradd --create-home --uid 1000 recause && mkdir /data /served /mlartifacts && chown recause /data /served /mlartifacts

COPY pyproject.toml constraints.txt README.md LICENSE /source/
COPY data_contracts /source/data_contracts
COPY flows /source/flows
COPY pipeline /source/pipeline
COPY recause /source/recause
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source[postgres,s3]"

USER 1000
WORKDIR /data
ENV DO_NOT_TRACK=true MLFLOW_DISABLE_TELEMETRY=true PREFECT_SERVER_ANALYTICS_ENABLED=false
EXPOSE 8000
HEALTHCHECK --start-period=120s CMD ["python", "-c", "import urllib.request as web; web.build_opener(web.ProxyHandler({})).open('http://127.0.0.1:8000/health')"]
CMD ["sh", "-c", "exec recause serve \"${STUDY:?Set STUDY to the name of the study}\" --host 0.0.0.0 --port 8000 --log /served"]
