# One image for workers, the desk and the command line.
ARG BASE=python:3.13.7-slim-trixie
FROM ${BASE}

# Local sandboxes see this image's /usr, so the tools that agents need are installed here.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap ca-certificates curl git git-lfs procps ripgrep slirp4netns \
    && rm -rf /var/lib/apt/lists/*

# Outside /usr, where no sandbox sees it.
COPY . /src
RUN python3 -m venv /opt/outlast \
    && /opt/outlast/bin/pip install --no-cache-dir --constraint /src/constraints.txt "/src[anthropic,otel]" \
    && rm -rf /src \
    && useradd --create-home --uid 10001 outlast

ENV PATH=/opt/outlast/bin:$PATH OUTLAST_HOME=/home/outlast/data PYTHONUNBUFFERED=1
USER 10001
WORKDIR /app
CMD ["outlast", "worker"]
