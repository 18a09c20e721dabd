# The image for launch/gke.py. From the repository's root:
#   docker build -f launch/Dockerfile -t IMAGE . && docker push IMAGE
FROM python:3.12-slim
WORKDIR /crisp
COPY setup.py pyproject.toml README.md launch/constraints.txt ./
COPY configs configs
COPY crisp_jax crisp_jax
COPY data_gen data_gen
RUN pip install --no-cache-dir --constraint constraints.txt '.[tpu,wandb]'
ENTRYPOINT ["crisp"]
