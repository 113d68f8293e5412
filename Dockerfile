FROM python:3.11-slim-bookworm

# Redis is here only for a home folder in which the first release's image kept its state.
RUN apt-get update \
    && apt-get install -y --no-install-recommends redis-server \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 user

WORKDIR /src
COPY requirements.txt ./
RUN pip install --no-cache-dir --require-hashes -r requirements.txt
COPY pyproject.toml README.md ./
COPY rotator rotator
COPY proxy proxy
RUN pip install --no-cache-dir --no-deps --no-build-isolation .

USER 1000
ENV HOME=/home/user
WORKDIR /home/user
EXPOSE 7860
# HTTP_PROXY is for providers, and not for this.
HEALTHCHECK CMD no_proxy=127.0.0.1 python -c "import urllib.request; urllib.request.urlopen('http://127.0.0.1:7860/health')"

# Otherwise state is in SQLite under the home folder, or in the Redis that REDIS_URL names.
ENTRYPOINT ["sh", "-c", "if [ -z \"$REDIS_URL\" ] && [ -d appendonlydir ]; then \
redis-server --bind 127.0.0.1 --appendonly yes --daemonize yes; export REDIS_URL=redis://127.0.0.1:6379; fi; \
exec rotator serve --host 0.0.0.0 --port 7860 \"$@\"", "rotator"]
