# A team's set-up: PostgreSQL, MLflow, Prefect, the schedule and the server. docs/operations.md says how to use it.
name: recause

x-recause: &recause
  build: .
  init: true
  restart: unless-stopped
  healthcheck: {disable: true}

x-addresses: &addresses
  MLFLOW_TRACKING_URI: http://mlflow:5000
  PREFECT_API_URL: http://prefect:4200/api

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: recause
      POSTGRES_DB: mlflow
      POSTGRES_PASSWORD: ${DATABASE_PASSWORD:?Choose one, of letters and digits}
    configs:
      - {source: databases, target: /docker-entrypoint-initdb.d/databases.sql}
    volumes: [databases:/var/lib/postgresql/data]
    healthcheck: {test: [CMD, pg_isready, --host, 127.0.0.1], interval: 2s, retries: 60}

  mlflow:
    <<: *recause
    command: mlflow server --host 0.0.0.0 --port 5000 --workers 2 --artifacts-destination /mlartifacts
    environment:
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg://recause:${DATABASE_PASSWORD}@postgres:5432/mlflow
      MLFLOW_SERVER_ALLOWED_HOSTS: mlflow:5000,localhost:5000,127.0.0.1:5000
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    ports: [127.0.0.1:5000:5000]
    volumes: [models:/mlartifacts]
    depends_on: {postgres: {condition: service_healthy}}

  prefect:
    <<: *recause
    command: prefect server start --host 0.0.0.0 --port 4200
    environment:
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://recause:${DATABASE_PASSWORD}@postgres:5432/prefect
      PREFECT_SERVER_UI_API_URL: /api
      # Prefect copies its UI when it starts, by default into site-packages, where user 1000 may not write.
      PREFECT_UI_STATIC_DIRECTORY: /data/prefect-ui
      # Prefect does not check the Host header, so only a password keeps out a page that rebinds its domain.
      PREFECT_SERVER_API_AUTH_STRING: admin:${PREFECT_PASSWORD:?Choose one, for the UI and the API}
      PREFECT_SERVER_CORS_ALLOWED_ORIGINS: http://127.0.0.1:4200,http://localhost:4200
    ports: [127.0.0.1:4200:4200]
    depends_on: {postgres: {condition: service_healthy}}

  # This and the server end if what they need is not there yet, and are started again until it is.
  schedule:
    <<: *recause
    command: recause schedule /study/study.toml --cron "0 3 * * *" --refresh-cron "5 * * * *"
    environment:
      <<: *addresses
      PREFECT_API_AUTH_STRING: admin:${PREFECT_PASSWORD}
    volumes: ["${STUDY_FOLDER:?The folder that holds study.toml and its data}:/study:ro", workspace:/data, served:/served]
    depends_on: [mlflow, prefect]

  server:
    build: .
    init: true
    restart: unless-stopped
    environment:
      <<: *addresses
      STUDY: ${STUDY:?The name of the study}
      RECAUSE_TOKEN: ${RECAUSE_TOKEN:?A secret for clients to send}
    ports: [127.0.0.1:8000:8000]
    volumes: [served:/served]
    depends_on: [mlflow]

configs:
  databases:
    content: CREATE DATABASE prefect;

volumes: {databases: {}, models: {}, workspace: {}, served: {}}
