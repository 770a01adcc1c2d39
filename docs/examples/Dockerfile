# The reaper as a sidecar. docs/hosts.md has the flags to run it with. Build it from the top of the checkout:
#     podman build -f docs/examples/Dockerfile -t reaper .
FROM python:3.13-slim
COPY pyproject.toml README.md LICENSE /src/
COPY reaper /src/reaper
RUN pip install --no-cache-dir /src
ENTRYPOINT ["reaper", "--log-format", "json"]
CMD ["--watch", "/locks"]
